# @package _global_
# Tells four shapes apart in noisy pictures, and stops when the moving average's AUC no longer rises
task:
  _target_: shapes.Shapes

batch:
  size: 32
accumulation:
  micro_batch: 32
train:
  steps: 5000
optimizer:
  _target_: torch.optim.NAdam
  lr: 0.005
ema:
  decay: 0.97
eval:
  every: 50
  metric: eval_ema_auc
  mode: max
  patience: 3
checkpoint:
  keep_best: true
callbacks:
  gap:
    _target_: shapes.Gap
log:
  every: 250
