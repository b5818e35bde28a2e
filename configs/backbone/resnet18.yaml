name: resnet18.tv_in1k # timm's name
weights: null # null: download the pretrained ones; a timm or torchvision state dict file; or random
output_layer: layer3
final_relu: ${oc.select:recipe.final_relu,true} # keep the ReLU after that layer
train_from: layer3.1 # the lowest trained layer; all: the whole network; none: NetVLAD alone
learning_rate: 2e-4 # of the trained layers, in the default recipe
pixels: null # the image size, such as 307200 for 640 x 480; null: the median image's, up to that
