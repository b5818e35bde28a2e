# @package _global_
recipe:
  epochs: 10
  loss:
    _target_: examples.own_loss.contrastive_loss
    margin: 0.1

callbacks:
  drift:
    _target_: examples.own_loss.CentroidDrift
  early_stopping:
    _target_: pytorch_lightning.callbacks.EarlyStopping
    monitor: val/recall@1
    mode: max
    patience: 1
