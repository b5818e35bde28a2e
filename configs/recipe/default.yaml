# @package _global_
recipe:
  name: default
  epochs: 3
  patience: 2 # stop after this many epochs with no better validation score
  monitor: [1, 5] # the score is the mean of these recalls
  monitor_both_ways: true # also with the database as queries, which steadies the score on a small split

  final_relu: true # where the backbone's config does not say
  clusters: 64
  sides: true # sum the left and the right of the image apart, which doubles the descriptor
  max_dim: 8192 # a larger NetVLAD is cut to this by a trained projection of each cluster's channels; null: never
  init: cosine # or distance, the paper's equation
  init_ratio: 10 # how far a descriptor's best cluster outweighs its second at the start

  positive_radius: null # null: 0.4 of the data's radius, so 10 m of 25
  min_positive_distance: null
  max_heading_gap: 40 # with headings known, positives face within this many degrees; with none close, a radius away will do
  negative_radius: null # null: the data's radius

  batches: mined # from positions; or places, as in places.yaml
  batch_queries: 16
  refresh_queries: 4000 # mine with fresh descriptors after this many queries
  negatives: 1 # mined for each query
  candidates: null # mine among this many random negatives; null: all, up to 20,000
  share_batch: true # positives are anchors too, and every far image in the batch is a negative
  reuse_descriptors: true # mining embeds only what the steps since the last mining have not

  batch_places: 16 # P, with batches=places
  place_images: 4 # K
  look_alikes: 8 # a batch is made of groups of this many places that look alike; 1: random places

  loss: softmax # the triplet loss made smooth; triplet, the paper's hinge; multi_similarity; or your own, by name or as {_target_: ...}
  margin: 0.1 # of the hinge, on squared distances; it also says which triplets count as active
  temperature: 0.04 # of the softmax
  multi_similarity: { alpha: 1, beta: 50, base: 0, epsilon: 0.1 } # epsilon is its miner's; null: no miner

  optimizer: adam # or sgd
  learning_rate: ${backbone.learning_rate}
  layer_learning_rate: 1e-3 # of the NetVLAD layer
  weight_decay: 0
  halve_every: null # epochs; null: a short warm-up, then a straight fall to zero
  pretrained_share: auto # of the saved backbone; the rest is as trained. auto: 0.5, or 0 if it began at random

augment:
  enabled: false
  crop: 0.25 # the most of each side that is cut off
  perspective: 0.2 # the most that a corner moves, in halves of the image
  colour: 1 # the strength of changes to brightness, contrast, saturation and tint
  night: 0.2 # the share of views that are made to look like night
  views: 3 # of each image, cached at the trunk if they fit and are used more than once; 0: a new one at every step
  pixels: null # the image size in the steps, also when not enabled; null: backbone.pixels

whitening:
  enabled: true
  dim: null # project to exactly this many; null: keep every dimension
  rank: 256 # with no dim, damp this many directions in which views of one place differ
  project: false # with no dim, project to 4,096, or to as many as the images span
  shrinkage: 0.3 # 0 is full whitening, and more is gentler
  database_only: false
