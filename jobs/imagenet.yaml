# ResNet-50 on ImageNet by the classic recipe, for one node of 8 GPUs. A smaller machine runs it with what it has.
#
#   IMAGENET_DIR=/path/to/imagenet python -m launcher submit jobs/imagenet.yaml
#
# torchvision publishes 76.130% top-1 for this recipe. That has not been reproduced with this file.
name: imagenet

resources:
  nodes: 1
  gpus_per_node: 8
  time: 24:00:00
  # cpus_per_rank: 12       # decoding is what starves a GPU: ask for the node's cores, divided by its GPUs

data:
  root: ${IMAGENET_DIR}     # holds train/ and val/, each with a folder per class
  image_size: 224

model:
  name: resnet50

train:
  epochs: 90
  batch_size: 256           # over all GPUs
  micro_batch_size: 32      # fewer GPUs accumulate, so batch norm sees 32 images everywhere

optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1e-4}
schedule: {name: multistep, milestones: [30, 60], gamma: 0.1}
