# @package _global_
# A tiny BERT with a class of your own in every strategy slot
defaults:
  - /model: bert_tiny

task: {_target_: gacc.recipes.bert.BertTask, model: "${model}", data: "${data}"}
data: {seq_len: 32}
train: {steps: 30}

optimizer: {_target_: my_strategies.SignMomentum, lr: 2e-3, beta: 0.8}
schedule: {_target_: my_strategies.InverseRoot}
scaler: {_target_: my_strategies.OnlyDown, scale: 256}
accumulation: {_target_: my_strategies.FullFirst, micro_batch: 12}
logger: {_target_: my_strategies.LastLoss}
bucket: {_target_: my_strategies.OneEach}
sharding: {_target_: my_strategies.ShardIfLarge, above: 100000}
