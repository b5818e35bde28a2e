defaults: [resnet18, _self_]
name: vit_base_patch14_dinov2.lvd142m
learning_rate: 1e-4 # twice as wide as dinov2, so half its rate
