# @package _global_
# Fine-tunes a pretrained model on the labelled texts or pairs in data.path: one label, several, or a number.
defaults:
  - override /schedule: linear
  - _self_

task:
  _target_: gacc.recipes.classify.classifier
  model: ${model}
  data: ${data}
  # task.objective is single_label, multi_label or regression. Set here, it would look like a change to older runs.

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
