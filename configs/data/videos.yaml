name: videos
root: ??? # videos at any depth, each with a track of the same name beside it: drive.mp4 and drive.gpx or drive.csv
every: null # how far apart frames are taken, such as 10m or 2s; null: 5m
clock_offset: null # seconds to add to the camera's clock to get the tracks'
radius: 25 # metres within which a match is right
