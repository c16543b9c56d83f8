name: swept-1
runs_dir: /home/me/project/runs
copy_to: null
workdir: /home/me/project
env: {}
pass_env: []
modules: []
setup: []
command:
- test
- '2'
- -lt
- '2'
params:
  x: 2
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
