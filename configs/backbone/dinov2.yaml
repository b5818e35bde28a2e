defaults: [resnet18, _self_]
name: vit_small_patch14_dinov2.lvd142m
learning_rate: 2e-4
