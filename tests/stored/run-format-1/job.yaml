name: stored
runs_dir: /home/me/project/runs
workdir: /home/me/project
env: {}
setup: []
command: null
params: {}
backend: ddp
task: classification
resources:
  nodes: 1
  gpus_per_node: 0
  gpu_type: null
  ranks_per_node: null
  cpus_per_rank: null
  memory_per_node: null
  time: null
slurm:
  partition: null
  account: null
  options: {}
launch:
  executor: local
  python: null
data:
  root: generated
  classes: null
  image_size: 16
  val_resize: null
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  workers: auto
  max_unreadable: 100
  max_val_samples: 50
  node_local: false
model:
  name: tiny_models:stateful
  args: {}
  weights: null
train:
  epochs: 2
  max_steps: 4
  batch_size: 200
  micro_batch_size: null
  precision: fp32
  seed: 0
  compile: auto
  channels_last: true
  log_every: 50
optimizer:
  name: sgd
  lr: 0.05
  momentum: 0.9
  weight_decay: 0.0001
schedule:
  name: cosine
  warmup_epochs: 0
  milestones:
  - 30
  - 60
  gamma: 0.1
checkpoint:
  every: 15m
  every_steps: null
  keep: 3
