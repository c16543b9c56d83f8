# ResNet-50 in 37 epochs with LARS, in the manner of MLPerf Training.
#
# MLPerf's target is 75.9% top-1. MLPerf's LARS applies the learning rate before the momentum, whereas the LARS used
# here applies it afterwards. This file's score has not been measured.
extends: imagenet.yaml
name: imagenet-lars

resources: {time: 8:00:00}
train: {epochs: 37, batch_size: 3264, micro_batch_size: 204, label_smoothing: 0.1}
optimizer: {name: lars, lr: 10.5, weight_decay: 5e-5, no_decay: [norms, biases]}
schedule: {name: polynomial, power: 2, warmup_epochs: 2}
