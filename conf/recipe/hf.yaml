# @package _global_
# Trains the transformers masked or causal language model in model.pretrained on the text in data.path.
defaults:
  - override /schedule: cosine
  - _self_

task:
  _target_: gacc.recipes.hf.HfTask
  model: ${model}
  data: ${data}

data:
  seq_len: 128
batch:
  size: 32
accumulation:
  micro_batch: 8
train:
  epochs: 1
optimizer:
  lr: 0.00005
schedule:
  warmup_steps: 10
