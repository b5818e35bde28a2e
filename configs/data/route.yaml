name: route
database: ??? # the frames of one traversal
queries: ??? # the same frames of another
tolerance: 2 # frames within which a match is right
pair_by: auto # order, or the number in the frames' names; auto: whichever the names call for
