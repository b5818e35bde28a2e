name: route
database: ??? # the frames of one traversal, or a video
queries: ??? # the same frames of another
tolerance: 2 # frames within which a match is right
pair_by: auto # order, or the number in the frames' names; auto: whichever the names call for, or the videos' tracks
every: null # how far apart a video's frames are taken, such as 0.5s or 10m; null: 1s, or 5m along tracks
clock_offset: null # seconds to add to the camera's clock to get the tracks'
radius: 25 # metres within which a match is right, for two videos with tracks
