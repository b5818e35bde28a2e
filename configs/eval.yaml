defaults:
  - _self_
  - data: demo
  - backbone: resnet18 # for vlad and bow, when the model has no backbone of its own
  - logger: csv

model: null # a model, an .npz or .h5 of descriptors, or a list: 'model=[A,B]'; null: the baselines alone
also: {} # more data sets, each under a name: +data@also.night=route also.night.database=DIR ...
baselines: [vlad, bow, sift-vlad, sift-bow]
split: null # train, val, test or all; null: test, else val, else all
rerank: 0 # reorder this many results by the backbone's local features
verify: 0 # reorder this many results by SIFT and RANSAC
sequence: null # online or offline: also localise the queries as a drive
output_dir: null # null: outputs/eval-DATE-TIME
cache:
  dir: null # where descriptors wait to be searched; null: output_dir
  keep: true # leave them there for reuse, if you named either folder; a killed run resumes in any case
device: auto
precision: auto # auto, float32, bfloat16 or float16
seed: 0
skip_damaged: false
