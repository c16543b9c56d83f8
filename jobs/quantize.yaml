# Quantization-aware training turns a trained ResNet-18 into an int8 one. It needs the extra `int8`.
#
#   WEIGHTS=runs/imagenette-20270101-120000 python -m launcher submit jobs/quantize.yaml --wait
#   python -m launcher export quantize int8.pt2
#
# Any other job can do so too: submit jobs/yolov3-coco.yaml model.weights=RUN compress.method=qat optimizer.lr=1e-5
extends: prune-csgd.yaml
name: quantize

compress: {method: qat, keep_flops: null, residuals: null}
train: {epochs: 3}
optimizer: {lr: 0.001}
