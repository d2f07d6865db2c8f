# @package _global_
# Quick start: a tiny Llama learns the next byte of demo text. model.pretrained takes a Llama, Mistral or Qwen.
defaults:
  - /model: llama_tiny
  - override /schedule: cosine
  - _self_

task:
  _target_: gacc.recipes.llama.causal_lm
  model: ${model}
  data: ${data}

data:
  tokenizer: bytes
  seq_len: 64
batch:
  size: 12
train:
  steps: 200
optimizer:
  lr: 0.001
  betas: [0.9, 0.99]
  weight_decay: 0.1
schedule:
  warmup_steps: 30
  min_lr: 0.0001
eval:
  every: 100
log:
  every: 25
