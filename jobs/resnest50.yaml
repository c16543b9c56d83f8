# ResNeSt-50 on 64 GPUs with Horovod, fp16 weights and fp32 master weights, following Zhang et al. 2020.
#
# The paper reports 81.03% top-1. That score has not been reproduced with this file.
extends: imagenet-large-batch.yaml
name: resnest50

resources: {nodes: 8, time: 24:00:00}
backend: horovod
model: {name: timm/resnest50d}     # For a deeper ResNeSt, add drop_block: 0.1 and dropout: 0.2.
augment: {policy: rand, mixup: 0.2, color_jitter: 0.4, lighting: 0.1}
train: {epochs: 270, micro_batch_size: 128, precision: fp16-master, label_smoothing: 0.1}
optimizer: {no_decay: [norms, biases]}
schedule: {name: cosine}
