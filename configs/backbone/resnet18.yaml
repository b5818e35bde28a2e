name: resnet18.tv_in1k # any of timm's names, or one that you registered
_target_: null # or your own class, as my.module.Thing; give its arguments as +backbone.NAME=VALUE
weights: null # null: download the pretrained ones; a timm or torchvision state dict file; or random
output_layer: auto # where to cut; auto: at a stride of about 16, which here is after layer3
final_relu: ${oc.select:recipe.final_relu,true} # keep the ReLU after that layer of a ResNet or VGG
train_from: auto # the lowest trained layer; auto: the last block or two, here layer3.1; all; or none: the aggregator alone
learning_rate: 2e-4 # of the trained layers, in the default recipe
pixels: null # the image size, such as 307200 for 640 x 480; null: the median image's, up to that
