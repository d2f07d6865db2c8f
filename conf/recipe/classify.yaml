# @package _global_
# Fine-tunes a pretrained encoder on the labelled rows in data.path, and reports accuracy.
defaults:
  - override /schedule: linear
  - _self_

task:
  _target_: gacc.recipes.classify.classifier
  model: ${model}
  data: ${data}

model:
  pretrained: google-bert/bert-base-uncased
data:
  seq_len: 128
batch:
  size: 16
train:
  epochs: 3
optimizer:
  lr: 0.00005
schedule:
  warmup_steps: 10
