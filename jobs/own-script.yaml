# Runs your own program in place of the built-in trainer, once per rank and with the variables that torchrun sets.
#
#   python -m launcher submit jobs/own-script.yaml params.lr=0.05 --wait
name: own-script
resources: {ranks_per_node: 2}
command: [python, own_script.py, --lr, "${params.lr}"]
params: {lr: 0.1}
