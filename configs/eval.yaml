defaults:
  - _self_
  - data: demo
  - backbone: resnet18 # for vlad and bow, when the model has no backbone of its own
  - logger: csv

model: null # null: the baselines alone
baselines: [vlad, bow, sift-vlad, sift-bow]
split: null # train, val, test or all; null: test, else val, else all
rerank: 0 # reorder this many results by the backbone's local features
verify: 0 # reorder this many results by SIFT and RANSAC
output_dir: null # null: outputs/eval-DATE-TIME
cache:
  dir: null # where descriptors wait to be searched; null: output_dir
device: auto
precision: auto # auto, float32, bfloat16 or float16
seed: 0
skip_damaged: false
