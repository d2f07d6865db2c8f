# @package _global_
# BERT-base from random weights with AdamW, on your data.path. Needs GPUs.
defaults:
  - /model: bert_base
  - override /schedule: linear
  - _self_

task:
  _target_: gacc.recipes.bert.BertTask
  model: ${model}
  data: ${data}

data:
  tokenizer: google-bert/bert-base-uncased
  seq_len: 128
batch:
  size: 256
accumulation:
  micro_batch: 128
train:
  steps: 1000000
optimizer:
  lr: 0.0001
  eps: 0.000001
schedule:
  warmup_steps: 10000
eval:
  every: 10000
log:
  every: 100
