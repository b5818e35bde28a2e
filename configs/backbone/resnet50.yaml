defaults: [resnet18, _self_]
name: resnet50.tv_in1k
learning_rate: 5e-5
