# A published model, with a new head, on your own images: train/ and val/, each with a folder per class.
#
#   python -m launcher submit jobs/finetune.yaml data.root=/path/to/images --wait
#   python -m launcher export finetune model.safetensors
extends: imagenette.yaml
name: finetune

data: {root: "${DATA_DIR}", image_size: 224}
model: {name: timm/resnet18.a1_in1k, weights: pretrained, new_head: true, zero_last_gamma: false}
train: {epochs: 3, batch_size: 32}
optimizer:
  name: adamw
  lr: 2e-4
  weight_decay: 0.01
  multipliers: {fc: 10}     # the head, by its name in this model
schedule: {warmup_epochs: 0.5}
