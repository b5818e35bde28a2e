name: folders
root: ??? # holds images/{train,val,test}/{database,queries}/@east@north@...@.jpg
radius: 25 # metres within which a match is right
