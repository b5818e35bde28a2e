defaults:
  - _self_
  - data: demo # it must be given: the threshold holds only for data like this

model: ??? # the threshold is written into this file; its embeddings do not change
unknown_precision: 0.8 # the share of accepted matches that should be right
split: val
output_dir: null
cache:
  dir: null # where descriptors wait to be searched; null: the model's folder
device: auto
skip_damaged: false
