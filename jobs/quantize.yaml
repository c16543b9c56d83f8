# Quantization-aware training turns a trained ResNet-18 into an int8 model. This job needs the extra `int8`.
#
#   WEIGHTS=runs/imagenette-20270101-120000 python -m launcher submit jobs/quantize.yaml --wait
#   python -m launcher export quantize int8.pt2
#
# You can quantize the model of another job in the same way:
#
#   python -m launcher submit jobs/yolov3-coco.yaml model.weights=RUN compress.method=qat optimizer.lr=1e-5
extends: prune-csgd.yaml
name: quantize

compress: {method: qat, keep_flops: null, residuals: null}
train: {epochs: 3}
optimizer: {lr: 0.001}
