# ResNeXt-101 with synchronised InPlace-ABN, following Rota Bulò et al. 2018.
#
# The paper reports up to 50% less memory, for networks in which every batch norm feeds an activation. This file's score
# has not been measured.
extends: imagenet.yaml
name: resnext101-abn

model: {name: resnext101_64x4d, inplace_abn: true, sync_batch_norm: true}
augment: {color_jitter: 0.4, lighting: 0.1}
train: {precision: fp16}    # bf16 is too coarse to invert the activation where a batch norm's gamma is small.
optimizer: {name: nesterov}
