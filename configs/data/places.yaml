name: places
root: ??? # a folder a place: ROOT/PLACE/*.jpg, or ROOT/{train,val,test}/{database,queries}/PLACE/*.jpg
