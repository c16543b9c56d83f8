# Centripetal SGD removes 35% of the FLOPs of a trained ResNet-18. Set data and model as they were in training.
#
#   WEIGHTS=runs/imagenette-20270101-120000 python -m launcher submit jobs/prune-csgd.yaml --wait
#   python -m launcher export prune-csgd small.pt2
extends: imagenette.yaml
name: prune-csgd

model: {weights: "${WEIGHTS}", zero_last_gamma: false}    # WEIGHTS is a run, a checkpoint or a file.
compress:
  method: csgd              # The filters merge for two thirds of the epochs, and the rest is fine-tuning.
  keep_flops: 0.65
  residuals: false          # Pruning the channels of residual sums as well would need longer fine-tuning.
train: {epochs: 15}
optimizer: {name: sgd, lr: 0.02}
schedule: {warmup_epochs: 0}
