# Approximated Oracle Filter Pruning finds each layer's width by itself. It is run as prune-csgd.yaml is.
extends: prune-csgd.yaml
name: prune-aofp

compress:
  method: aofp
  residuals: true
  # For a run of some hundred steps. On ImageNet, the paper has 0.01, 1000 and 500, which are the defaults.
  threshold: 0.05
  interval: 3
  delay: 0
