name: pitts30k
root: ???
structs: null # the folder of the dbStruct .mat files; null: root/datasets, or root
radius: 25
