defaults: [resnet18, _self_]
name: resnet50.tv_in1k
train_from: layer3.5
learning_rate: 5e-5
