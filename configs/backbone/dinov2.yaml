defaults: [resnet18, _self_]
name: vit_small_patch14_dinov2.lvd142m # or vit_base_..., vit_large_...
output_layer: norm
train_from: blocks.-2 # counted from the end, so it suits the larger ones too
learning_rate: 1e-4
