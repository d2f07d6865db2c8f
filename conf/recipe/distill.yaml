# @package _global_
# Teaches the causal model in model.pretrained from the one in task.teacher, on conversations or text.
defaults:
  - override /schedule: cosine
  - _self_

task:
  _target_: gacc.recipes.distill.distill
  model: ${model}
  data: ${data}
  teacher: null
  temperature: 1.0
  divergence: forward
  hard_weight: 0.0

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
  # An adapter needs about ten times the learning rate of full fine-tuning.
  lr: ${gacc.if_set:${lora.rank},0.0002,0.00002}
  weight_decay: 0.0
schedule:
  warmup_steps: 10
