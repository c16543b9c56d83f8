name: stored
runs_dir: /home/me/project/runs
copy_to: null
workdir: /home/me/project
env: {}
pass_env: []
modules: []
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
  gpu_flag: gpus-per-node
  options: {}
launch:
  executor: local
  via: auto
  mpi: null
  max_restarts: 3
  hang_timeout: 15m
  stop_timeout: 2m
  resumable: false
  python: null
container:
  runtime: null
  image: null
  mounts: []
  args: []
data:
  root: generated
  stage: null
  classes: null
  image_size: 16
  train_size: null
  grow_from: null
  grow_between:
  - 0.5
  - 0.8
  val_resize: null
  ten_crop: false
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  workers: auto
  decode: cpu
  max_unreadable: 100
  max_val_samples: 50
  node_local: false
augment:
  policy: none
  operations: 2
  magnitude: 9
  color_jitter: 0
  hue_jitter: 0
  lighting: 0
  erasing: 0
  repeats: 1
  mixup: 0
  cutmix: 0
  mix_off_epochs: 0
model:
  name: tiny_models:stateful
  args: {}
  weights: null
  strip_prefix: null
  new_head: false
  partial: false
  init: default
  zero_last_gamma: false
  dropout: 0
  drop_block: 0
  drop_block_size: 7
  drop_block_in:
  - layer3
  - layer4
  sync_batch_norm: false
  inplace_abn: false
train:
  epochs: 2
  max_steps: 4
  batch_size: 200
  micro_batch_size: null
  precision: fp32
  loss_scale: null
  label_smoothing: 0
  ema: 0
  ema_every: 1
  validate_every: 1
  histograms: false
  seed: 0
  compile: auto
  profile: false
  channels_last: true
  gradient_compression: none
  log_every: 50
optimizer:
  name: sgd
  lr: 0.05
  lr_batch: null
  momentum: 0.9
  beta2: 0.999
  eps: null
  trust: 0.001
  weight_decay: 0.0001
  no_decay: []
  multipliers: {}
  freeze: []
  l1: {}
  masks: {}
  clip_norm: null
  clip_value: null
schedule:
  name: cosine
  per: step
  warmup_epochs: 0
  warmup_from: 0
  final: 0
  milestones:
  - 30
  - 60
  period: null
  gamma: 0.1
  power: 2
checkpoint:
  every: 15m
  every_steps: null
  keep: 3
  keep_every: null
  key_file: null
  key_variable: null
