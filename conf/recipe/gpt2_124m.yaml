# @package _global_
# GPT-2 (124M) from random weights, on 10 billion tokens of your data.path. Needs GPUs.
defaults:
  - /model: gpt2
  - override /schedule: cosine
  - _self_

task:
  _target_: gacc.recipes.gpt.GptTask
  model: ${model}
  data: ${data}
  bias: true

data:
  tokenizer: openai-community/gpt2
  seq_len: 1024
batch:
  size: 512
accumulation:
  micro_batch: 16
train:
  steps: 19074
optimizer:
  lr: 0.0006
  betas: [0.9, 0.95]
  weight_decay: 0.1
schedule:
  warmup_steps: 700
  min_lr: 0.00006
eval:
  every: 500
