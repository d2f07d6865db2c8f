# @package _global_
# Aligns the causal model in model.pretrained on the pairs of replies in data.path, with DPO, SimPO or ORPO.
defaults:
  - override /schedule: cosine
  - _self_

task:
  _target_: gacc.recipes.preferences.dpo
  model: ${model}
  data: ${data}
  objective: dpo
  beta: 0.1
  gamma: 0.5

data:
  seq_len: 2048
batch:
  size: 16
accumulation:
  micro_batch: 64
  micro_tokens: 4096
train:
  epochs: 1
optimizer:
  # Preferences take a far lower learning rate than conversations do. An adapter needs about ten times as much.
  lr: ${gacc.if_set:${lora.rank},0.00001,0.000001}
  weight_decay: 0.0
schedule:
  warmup_steps: 10
