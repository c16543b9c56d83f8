# ResNet-18 from scratch on Imagenette, fast.ai's ten classes of ImageNet. One GPU is enough. A CPU works, slowly.
#
#   python -m launcher data fetch imagenette-320 data/imagenette
#   python -m launcher submit jobs/imagenette.yaml --wait
extends: imagenet.yaml
name: imagenette

resources: {gpus_per_node: 1, time: 1:00:00}
data: {root: "${IMAGENETTE_DIR:-../data/imagenette}", image_size: 128}
model: {name: resnet18, zero_last_gamma: true}
train: {epochs: 20, batch_size: 64, micro_batch_size: null, label_smoothing: 0.1}
optimizer: {name: nesterov, lr: 0.1, weight_decay: 5e-4, no_decay: [norms, biases]}
schedule: {name: cosine, warmup_epochs: 2}
