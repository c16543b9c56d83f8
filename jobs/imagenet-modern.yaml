# ResNet-50 with torchvision's second recipe. The run takes days, and continues by itself after each time limit.
#
# torchvision publishes 80.858% top-1. That score has not been reproduced with this file.
extends: imagenet.yaml
name: imagenet-modern

data: {train_size: 176, val_resize: 232}
augment: {policy: trivial, erasing: 0.1, repeats: 4, mixup: 0.2, cutmix: 1.0}
train:
  epochs: 600
  batch_size: 1024
  micro_batch_size: 128
  label_smoothing: 0.1
  ema: 0.99891              # torchvision gives 0.99998, but adjusts it for the batch and the epochs to this value.
  ema_every: 32
  validate_every: 5
optimizer: {lr: 0.5, weight_decay: 2e-5, no_decay: [norms]}
schedule: {name: cosine, warmup_epochs: 5, warmup_from: 0.01}
