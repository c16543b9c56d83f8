# ResNet-50 on 32 GPUs with a batch of 8,192, following Goyal et al. 2017.
#
# The paper reports 76.26% top-1. That score has not been reproduced with this file.
extends: imagenet.yaml
name: imagenet-large-batch

resources: {nodes: 4, time: 8:00:00}
model: {zero_last_gamma: true}
train: {batch_size: 8192}
optimizer: {name: nesterov, lr: 0.1, lr_batch: 256, no_decay: [norms]}
schedule: {warmup_epochs: 5, warmup_from: 0.03125, milestones: [30, 60, 80]}     # The rate warms up from 0.1 to 3.2.
