name: gsv_cities
root: ??? # holds Dataframes/ and Images/
cities: null # names in Dataframes/, such as [London,Boston]; null: all
skip_missing: false # go on without the images that Dataframes/ lists and Images/ lacks
