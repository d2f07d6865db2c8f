# @package _global_
# NVIDIA's BERT-large LAMB recipe, phase 2: 512 tokens a sequence, from phase 1's weights and moments.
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
  seq_len: 512
batch:
  size: 32768
accumulation:
  micro_batch: 16
train:
  steps: 1563
optimizer:
  lr: 0.004
  always_adapt: false
schedule:
  warmup_steps: 200  # 12.8% of the run
  from_start: true
eval:
  every: 200
log:
  every: 1
checkpoint:
  init_from: runs/bert_large_phase1
  init_moments: true
  init_step_count: false  # NVIDIA's script counts LAMB's steps from 1 again.
