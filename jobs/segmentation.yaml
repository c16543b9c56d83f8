# DeepLabV3 on images/ and masks/ folders under train/ and val/. The labels below are CamVid's, so set your own.
#
#   SEGMENTATION_DIR=/path/to/camvid python -m launcher submit jobs/segmentation.yaml model.weights=pretrained
#   python -m launcher eval segmentation 'segmentation={scales: [0.75, 1, 1.25], flip: true}' --draw predicted
name: segmentation
task: segmentation

resources: {nodes: 1, gpus_per_node: 1, time: 4:00:00}
data:
  root: ${SEGMENTATION_DIR}
  image_size: 352           # Training crops to this size, and validation slides a window of this size over an image.
segmentation:
  num_classes: 11           # With null, the classes are counted in the masks. data.classes can name the classes.
  ignore: [11, 255]
augment: {color_jitter: 0.3}
model: {name: deeplabv3_resnet50}
train: {epochs: 100, batch_size: 8, validate_every: 5}
optimizer: {name: sgd, lr: 0.01, momentum: 0.9, weight_decay: 1e-4}
schedule: {name: polynomial, power: 0.9, warmup_epochs: 1}
