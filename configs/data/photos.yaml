name: photos
root: ??? # photos with GPS in their EXIF or XMP, at any depth
radius: 25 # metres within which a match is right
