defaults: [resnet18, _self_]
name: vgg16.tv_in1k
output_layer: conv5_3
final_relu: false
train_from: conv5_1
learning_rate: 2e-5
