# @package _global_
# Batches of P places by K images, and the multi-similarity loss. default.yaml explains each option.
defaults: [default, _self_]

recipe:
  name: places
  epochs: 4
  batches: places
  loss: multi_similarity

augment:
  enabled: true
