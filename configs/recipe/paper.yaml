# @package _global_
# Arandjelović et al. (CVPR 2016), as the authors' code ran it. default.yaml explains each option.
defaults: [default, _self_]

recipe:
  name: paper
  epochs: 30
  patience: null
  monitor: [5]
  monitor_both_ways: false
  final_relu: false
  sides: false
  max_dim: null
  init_ratio: 100
  positive_radius: 10
  min_positive_distance: 1
  max_heading_gap: null
  batch_queries: 4
  refresh_queries: 1000
  negatives: 10
  candidates: 1000
  share_batch: false
  reuse_descriptors: false
  loss: triplet
  optimizer: sgd
  learning_rate: ${oc.select:paper_rates.${oc.select:data.name,other},1e-3}
  layer_learning_rate: ${.learning_rate}
  weight_decay: 1e-3
  halve_every: 5
  pretrained_share: 0

paper_rates: { pitts250k: 1e-4, tokyotm: 1e-4 }

whitening:
  project: true
  shrinkage: 0
  database_only: true
