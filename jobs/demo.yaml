# Two ranks train a ResNet-18 to tell ten patterns apart. The JPEGs are generated, so this job needs no data and no GPU.
#
#   python -m launcher submit jobs/demo.yaml --wait
name: demo
resources: {ranks_per_node: 2}
data: {root: generated, image_size: 32}
model: {name: resnet18}
train: {epochs: 4, batch_size: 64}
optimizer: {lr: 0.02}
schedule: {name: cosine, warmup_epochs: 0.5}
