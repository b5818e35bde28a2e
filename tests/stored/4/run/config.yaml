also: {}
output_dir: OUT
overwrite: false
resume: null
model: null
descriptor_dim: null
seed: 0
skip_damaged: false
unknown_precision: 0.8
checkpoint_minutes: 10
trainer:
  max_epochs: 1
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: auto
callbacks: {}
cache:
  enabled: true
  device_share: 0.5
  memory_gb: 4
  disk_gb: 200
  dir: null
data:
  name: folders
  root: STREET
  queries: null
  radius: 25
recipe:
  name: default
  epochs: 3
  patience: 2
  monitor:
  - 1
  - 5
  monitor_both_ways: true
  final_relu: true
  clusters: 2
  sides: true
  max_dim: 64
  init: cosine
  init_ratio: 10
  positive_radius: null
  min_positive_distance: null
  max_heading_gap: 40
  negative_radius: null
  batches: mined
  batch_queries: 8
  refresh_queries: 4000
  negatives: 1
  candidates: null
  share_batch: true
  reuse_descriptors: true
  batch_places: 16
  place_images: 4
  look_alikes: 8
  loss: softmax
  margin: 0.1
  temperature: 0.04
  multi_similarity:
    alpha: 1
    beta: 50
    base: 0
    epsilon: 0.1
  optimizer: adam
  learning_rate: 0.0002
  layer_learning_rate: 0.001
  weight_decay: 0
  halve_every: null
  pretrained_share: 0
augment:
  enabled: true
  crop: 0.25
  perspective: 0.2
  colour: 1
  night: 0.2
  views: 3
  pixels: null
whitening:
  enabled: true
  dim: null
  rank: 256
  project: false
  shrinkage: 0.3
  database_only: false
backbone:
  name: resnet18.tv_in1k
  _target_: null
  weights: random
  output_layer: conv1
  final_relu: true
  train_from: none
  learning_rate: 0.0002
  pixels: 1024
aggregator:
  name: netvlad
logger:
  name: csv
