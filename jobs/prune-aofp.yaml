# Approximated Oracle Filter Pruning finds each layer's width by itself. Submit this job as prune-csgd.yaml shows.
extends: prune-csgd.yaml
name: prune-aofp

compress:
  method: aofp
  residuals: true
  # These three values suit a run of a few hundred steps. The defaults are the paper's for ImageNet: 0.01, 1000 and 500.
  threshold: 0.05
  interval: 3
  delay: 0
