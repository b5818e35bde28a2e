defaults:
  - _self_
  - data: demo # it must be given: the calibration holds only for data like this

model: ??? # the calibration is written into this file; its embeddings do not change
unknown_precision: 0.9 # the share of `known` matches that should be right
split: null # train, val, test or all; null: val, else all (or its automatic val, if the model trained on it)
output_dir: null
cache:
  dir: null # where descriptors wait to be searched; null: the model's folder
device: auto
skip_damaged: false
