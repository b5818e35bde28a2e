# @package _global_
recipe:
  name: default
  epochs: 3
  patience: 2 # stop after this many epochs with no better validation score
  monitor: [1, 5] # the score is the mean of these recalls
  monitor_both_ways: true # also with the database as queries, which steadies the score on a small split

  final_relu: true # where the backbone's config does not say
  transformer_output: value # likewise
  clusters: 64
  sides: true # sum the left and the right of the image apart, which doubles the descriptor
  init: cosine # or distance, the paper's equation
  init_ratio: 10 # how far a descriptor's best cluster outweighs its second at the start

  positive_radius: null # null: 0.4 of the data's radius, so 10 m of 25
  min_positive_distance: null
  max_heading_gap: 40 # with headings known, positives face within this many degrees; with none close, a radius away will do
  negative_radius: null # null: the data's radius

  batch_queries: 16
  refresh_queries: 4000 # mine with fresh descriptors after this many queries
  negatives: 1 # mined for each query
  candidates: null # mine among this many random negatives; null: all, up to 20,000
  share_batch: true # positives are anchors too, and every far image in the batch is a negative

  loss: softmax # the triplet loss made smooth; or triplet, the paper's hinge
  margin: 0.1 # of the hinge, on squared distances; it also says which triplets count as active
  temperature: 0.04 # of the softmax

  optimizer: adam # or sgd
  learning_rate: ${backbone.learning_rate}
  layer_learning_rate: 1e-3 # of the NetVLAD layer
  weight_decay: 0
  halve_every: null # epochs; null: a short warm-up, then a straight fall to zero

whitening:
  enabled: true
  dim: null # project to exactly this many; null: 4,096 with 10,000 images or more, else keep every dimension
  project: false # with no dim, project a smaller set too: to 4,096, or to as many as it spans
  shrinkage: 0.3 # 0 is full whitening, and more is gentler
  database_only: false
