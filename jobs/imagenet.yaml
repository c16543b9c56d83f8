# ResNet-50 on ImageNet with the classic recipe, for one node of 8 GPUs. On a smaller machine, the job is fitted to it.
#
#   IMAGENET_DIR=/path/to/imagenet python -m launcher submit jobs/imagenet.yaml
#
# torchvision publishes 76.130% top-1 for this recipe. That score has not been reproduced with this file.
name: imagenet

resources:
  nodes: 1
  gpus_per_node: 8
  time: 24:00:00
  # cpus_per_rank: 12       # Slow decoding leaves a GPU idle, so ask for the node's cores divided by its GPUs.

data:
  root: ${IMAGENET_DIR}     # This folder holds train/ and val/, each with a folder per class.
  image_size: 224

model:
  name: resnet50

train:
  epochs: 90
  batch_size: 256           # This is the global batch, over all GPUs.
  micro_batch_size: 32      # Fewer GPUs accumulate gradients, so batch norm sees 32 images on any machine.

optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1e-4}
schedule: {name: multistep, milestones: [30, 60], gamma: 0.1}
