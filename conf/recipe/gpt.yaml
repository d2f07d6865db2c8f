# @package _global_
# Quick start: a tiny GPT learns the next byte of demo text, in about a minute on a laptop.
defaults:
  - /model: gpt_tiny
  - override /schedule: cosine
  - _self_

task:
  _target_: gacc.recipes.gpt.GptTask
  model: ${model}
  data: ${data}

data:
  tokenizer: bytes
  seq_len: 64
batch:
  size: 12
train:
  steps: 500
optimizer:
  lr: 0.001
  betas: [0.9, 0.99]
  weight_decay: 0.1
schedule:
  warmup_steps: 100
  min_lr: 0.0001
eval:
  every: 250
log:
  every: 50
