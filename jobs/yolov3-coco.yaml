# YOLOv3 on COCO 2017, or on any data in its layout. It needs the extra `detection`.
#
#   python -m launcher data fetch coco data/coco
#   python -m launcher submit jobs/yolov3-coco.yaml model.weights=pretrained     # loads ImageNet weights into the body
#
# The published AP is 31.1. That score has not been reproduced with this file.
name: yolov3-coco
task: detection

resources: {nodes: 1, gpus_per_node: 8, time: 24:00:00}
data:
  root: ${COCO_DIR:-../data/coco}     # This folder holds annotations/, train2017/ and val2017/.
  image_size: 416
  train_sizes: [320, 608]
augment: {color_jitter: 0.4, hue_jitter: 0.05}
model: {name: yolov3, args: {body: darknet53}}
train: {epochs: 270, batch_size: 64, micro_batch_size: 8, validate_every: 5}
optimizer: {name: sgd, lr: 0.001, lr_batch: 64, momentum: 0.9, weight_decay: 5e-4, no_decay: [norms, biases]}
schedule: {name: two-cosines, warmup_epochs: 2}
