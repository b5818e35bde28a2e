defaults:
  - _self_
  - data: demo
  - data@val_data: null # validate on another data set: val_data=folders val_data.root=DIR
  - data@test_data: null # test on another data set, likewise
  - recipe: default
  - backbone: resnet18
  - aggregator: netvlad
  - logger: csv

also: {} # more data to train on, with recipe=places: +data@also.NAME=KIND also.NAME.root=DIR
output_dir: null # null: outputs/train-DATE-TIME
overwrite: false # replace a run that is already in output_dir
resume: null # the output_dir of a run to go on with
model: null # a model file to fine-tune, in place of backbone.name and k-means
descriptor_dim: null # exactly this many dimensions, such as 1024; null: the aggregator's, up to recipe.max_dim
seed: 0
skip_damaged: false # leave out unreadable images, and list them in skipped.txt
unknown_precision: 0.9 # the share of `known` matches that should be right
checkpoint_minutes: 10 # save this often within an epoch; a kill loses no more than that

trainer: # Lightning's; add any other with +trainer.NAME=VALUE
  max_epochs: ${recipe.epochs}
  accelerator: auto # auto, cpu or cuda
  devices: 1
  num_nodes: 1
  precision: auto # auto, float32, bfloat16 or float16

callbacks: {} # Lightning's, each by a name of your choice: +callbacks.NAME._target_=CLASS +callbacks.NAME.ARGUMENT=VALUE

cache: # the frozen trunk's output goes to the first of these that it fits in
  enabled: true
  device_share: 0.5 # of the GPU's free memory
  memory_gb: 4
  disk_gb: 200
  dir: null # also for the descriptors that are being searched; null: output_dir
