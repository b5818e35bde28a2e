# @package _global_
# The published run of NetVLAD on DINOv2-B (Izquierdo and Civera, 2024). docs/by-place.md lists how this differs.
#   python train.py +experiment=gsv_cities data.root=GSV val_data=msls val_data.root=MSLS
defaults:
  - override /data: gsv_cities
  - override /recipe: places
  - override /backbone: dinov2_base

backbone:
  output_layer: norm
  train_from: blocks.-4
  learning_rate: 6e-5
  pixels: 103684 # 322 x 322

recipe:
  epochs: 4
  patience: null
  batch_places: 60
  place_images: 4
  look_alikes: 1
  layer_learning_rate: 6e-5
  pretrained_share: 0

augment:
  pixels: 50176 # 224 x 224
  views: 0
