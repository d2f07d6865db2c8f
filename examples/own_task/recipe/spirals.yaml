# @package _global_
task:
  _target_: spirals.Spirals
  width: 64
  noise: 0.05

batch:
  size: 32
train:
  steps: 200
optimizer:
  lr: 0.01
log:
  every: 50
