defaults: [resnet18, _self_]
name: vit_small_patch14_dinov2.lvd142m # or vit_base_..., vit_large_...
# Training takes the last block's values, which tell places apart. The final norm knows more of what things are.
output_layer: ${oc.select:recipe.transformer_output,norm}
train_from: blocks.-2 # counted from the end, so it suits the larger ones too
learning_rate: 2e-4
