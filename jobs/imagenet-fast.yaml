# ResNet-50 on ImageNet with every option for speed: packed and staged data, compiling, and images that start small.
#
#   python -m launcher data pack /path/to/imagenet /path/to/packed --short-side 375
#   IMAGENET_DIR=/path/to/packed python -m launcher submit jobs/imagenet-fast.yaml
#
# This recipe's score has not been measured.
extends: imagenet.yaml
name: imagenet-fast

resources: {cpus_per_rank: 8, time: 4:00:00}

data:
  stage: auto               # Copy the pack to each node's own disk, if it fits.
  train_size: 192           # Random crops show objects larger than validation does, so training uses a smaller size.
  grow_from: 128

train:
  batch_size: 2048
  micro_batch_size: 256
  compile: true
  gradient_compression: fp16

optimizer: {name: nesterov, lr: 0.8}
schedule: {name: cosine, warmup_epochs: 5}
