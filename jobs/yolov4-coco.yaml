# YOLOv4 on COCO 2017: CSPDarknet-53 with Mish, pyramid pooling, path aggregation, the GIoU loss and mosaics.
#
#   python -m launcher submit jobs/yolov4-coco.yaml model.weights=pretrained
#
# The published AP is 44.2. That score has not been reproduced with this file.
extends: yolov3-coco.yaml
name: yolov4-coco

data: {image_size: 608, train_sizes: [416, 736]}
detection: {mosaic: 0.5}
model: {name: yolov4, args: {body: cspdarknet53}}
train: {epochs: 320, label_smoothing: 0.01}
schedule: {name: skipping-cosine}
