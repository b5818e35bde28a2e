defaults: [resnet18, _self_]
name: vgg16.tv_in1k
final_relu: false
learning_rate: 2e-5
