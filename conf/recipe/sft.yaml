# @package _global_
# Fine-tunes the causal model in model.pretrained on the conversations in data.path. lora.rank=16 trains an adapter.
defaults:
  - override /schedule: cosine
  - _self_

task:
  _target_: gacc.recipes.sft.sft
  model: ${model}
  data: ${data}

data:
  seq_len: 2048
batch:
  size: 16
accumulation:
  micro_batch: 64
  micro_tokens: 4096
train:
  epochs: 3
optimizer:
  # An adapter needs about ten times the learning rate of full fine-tuning.
  lr: ${gacc.if_set:${lora.rank},0.0002,0.00002}
  weight_decay: 0.0
schedule:
  warmup_steps: 10
