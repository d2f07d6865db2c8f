# @package _global_
# NVIDIA's BERT-large LAMB recipe, phase 1: 128 tokens a sequence, on your data.path. Needs GPUs.
defaults:
  - /model: bert_large
  - override /optimizer: lamb
  - override /schedule: poly
  - _self_

task:
  _target_: gacc.recipes.bert.BertTask
  model: ${model}
  data: ${data}

data:
  tokenizer: google-bert/bert-base-uncased
  seq_len: 128
batch:
  size: 65536
accumulation:
  micro_batch: 64
train:
  steps: 7038
optimizer:
  lr: 0.006
  always_adapt: false
schedule:
  warmup_steps: 2000  # 28.43% of the run
  from_start: true
eval:
  every: 200
log:
  every: 1
run:
  dir: runs/bert_large_phase1
