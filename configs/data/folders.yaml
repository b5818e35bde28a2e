name: folders
root: ??? # holds images/{train,val,test}/{database,queries}/@east@north@...@.jpg
queries: null # a query folder, such as queries_night, by name or path; null: queries
radius: 25 # metres within which a match is right
