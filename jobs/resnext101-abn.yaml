# ResNeXt-101 with synchronised InPlace-ABN, after Rota Bulò et al. 2018.
#
# They publish up to 50% less memory, for networks whose every batch norm feeds an activation. This file's score has
# not been measured.
extends: imagenet.yaml
name: resnext101-abn

model: {name: resnext101_64x4d, inplace_abn: true, sync_batch_norm: true}
augment: {color_jitter: 0.4, lighting: 0.1}
train: {precision: fp16}    # bf16 is too coarse to invert the activation where gamma is small
optimizer: {name: nesterov}
