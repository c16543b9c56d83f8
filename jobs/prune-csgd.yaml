# Centripetal SGD takes 35% of the FLOPs out of a trained ResNet-18. Set data and model as they were in training.
#
#   WEIGHTS=runs/imagenette-20270101-120000 python -m launcher submit jobs/prune-csgd.yaml --wait
#   python -m launcher export prune-csgd small.pt2
extends: imagenette.yaml
name: prune-csgd

model: {weights: "${WEIGHTS}", zero_last_gamma: false}    # a run, a checkpoint or a file
compress:
  method: csgd              # two thirds of the epochs merge, and the rest fine-tunes
  keep_flops: 0.65
  residuals: false          # narrowing the residual sums too takes longer to recover from
train: {epochs: 15}
optimizer: {name: sgd, lr: 0.02}
schedule: {warmup_epochs: 0}
