# @package _global_
# Quick start: a tiny BERT learns masked words from demo text, in about a minute on a laptop.
defaults:
  - /model: bert_tiny
  - override /optimizer: lamb
  - override /schedule: linear
  - _self_

task:
  _target_: gacc.recipes.bert.BertTask
  model: ${model}
  data: ${data}

model:
  dropout: 0.0  # The run is too short to overfit.
data:
  seq_len: 16  # A run this short learns more from many short sequences.
batch:
  size: 128
accumulation:
  micro_batch: 128
train:
  steps: 700
optimizer:
  lr: 0.006
schedule:
  warmup_steps: 30
eval:
  every: 175
log:
  every: 50
