output_dir: OUT
overwrite: false
resume: null
model: null
seed: 0
skip_damaged: false
unknown_precision: 0.8
trainer:
  max_epochs: 1
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: auto
cache:
  enabled: true
  device_share: 0.5
  memory_gb: 4
  disk_gb: 200
  dir: null
data:
  name: folders
  root: STREET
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
  transformer_output: value
  clusters: 2
  sides: true
  init: cosine
  init_ratio: 10
  positive_radius: null
  min_positive_distance: null
  max_heading_gap: 40
  negative_radius: null
  batch_queries: 8
  refresh_queries: 4000
  negatives: 1
  candidates: null
  share_batch: true
  loss: softmax
  margin: 0.1
  temperature: 0.04
  optimizer: adam
  learning_rate: 0.0002
  layer_learning_rate: 0.001
  weight_decay: 0
  halve_every: null
whitening:
  enabled: true
  dim: null
  shrinkage: 0.3
  database_only: false
backbone:
  name: resnet18.tv_in1k
  weights: random
  output_layer: conv1
  final_relu: true
  train_from: conv1
  learning_rate: 0.0002
  pixels: 1024
logger:
  name: csv
