# @package _global_
# A Llama of 135M parameters from random weights, on 2.7 billion tokens of your data.path or data.mix. Needs GPUs.
defaults:
  - /model: llama_135m
  - override /optimizer: muon
  - override /schedule: wsd
  - _self_

task:
  _target_: gacc.recipes.llama.causal_lm
  model: ${model}
  data: ${data}

data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
  mask_documents: true
batch:
  size: 256
accumulation:
  micro_batch: 16
train:
  steps: 5150
optimizer:
  lr: 0.003
  betas: [0.9, 0.95]
schedule:
  warmup_steps: 200
eval:
  every: 250
checkpoint:
  every: 500
  keep: null
