# @package _global_
# Fine-tunes a sentence encoder on pairs of texts, with the other pairs of each update as negatives
task:
  _target_: sentences.Sentences
  path: pairs.jsonl
  pretrained: sentence-transformers/all-MiniLM-L6-v2

batch:
  size: 64
accumulation:
  micro_batch: 32
train:
  steps: 30
optimizer:
  lr: 2e-4
eval:
  every: 10
