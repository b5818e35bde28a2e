name: msls
root: ??? # holds train_val/
cities: null # to train on, such as [london,paris]; null: all
subtask: all
radius: 25
