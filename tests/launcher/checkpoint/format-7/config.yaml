seed: 0
deterministic: false
device: cpu
precision: fp32
compile: false
cuda_graphs: false
activation_checkpointing: false
task:
  _target_: tests.toys.Awkward
model: null
data:
  shuffle: false
  workers: 0
  path: null
  mix: null
  eval_path: null
  holdout: null
  format: null
  token_dtype: null
  encoding: null
  text_field: text
  pair_field: null
  label_field: label
  tokenizer: null
  vocab_size: null
  stride: null
  cache_dir: null
  seq_len: 128
  mask_documents: false
  train_on: assistant
  chat_template: null
  template_args: {}
  ignore_fields: []
  overlong: truncate
  packing: true
train:
  steps: 2
  epochs: null
batch:
  size: 7
accumulation:
  _target_: gacc.launcher.strategies.accumulation.EvenSplit
  steps: auto
  micro_batch: auto
  micro_tokens: null
  dtype: fp32
lora:
  rank: 4
  alpha: 6.0
  rslora: true
  dropout: 0.0
  targets: null
  also_train: []
  quantize: null
optimizer:
  _target_: gacc.ops.optimizers.Sgd
  lr: 0.3
  no_decay: []
  lr_multipliers: {}
  momentum: 0.0
  weight_decay: 0.0
schedule:
  _target_: gacc.launcher.strategies.schedule.Constant
  warmup_steps: 0
  warmup_ratio: null
clip:
  max_norm: 1.0
  after_reduce: true
ema:
  decay: null
bucket:
  _target_: gacc.launcher.strategies.buckets.BySize
  size_mb: 0.001
  overlap: true
  reduce_dtype: auto
  direct: true
scaler:
  _target_: gacc.launcher.strategies.scaler.auto
  max_skips: 5
  scale: 65536.0
  growth_factor: 2.0
  backoff_factor: 0.5
  growth_interval: 2000
  hysteresis: 1
  min_scale: 1.0
  max_scale: 4294967296.0
sharding:
  _target_: gacc.launcher.strategies.sharding.Zero
  stage: 1
  group_size: auto
  overlap: true
  embeddings: auto
  keep_whole: []
  keep_gathered: none
offload:
  optimizer: false
  activations: false
groups:
  broadcast: 1
  reduce: 1
  hierarchical: false
  compute_stream: false
pipeline:
  _target_: gacc.launcher.strategies.pipeline.Schedules
  stages: 1
  schedule: 1f1b
parallel:
  context: 1
  tensor: 1
  expert: 1
ops:
  backend: torch
  fused: true
launch:
  nproc: auto
  timeout_s: 60.0
  max_restarts: 0
  refit: true
slurm:
  nodes: 1
  gpus_per_node: null
  time: null
  partition: null
  account: null
  dependency: null
  signal_s: auto
  setup: []
  extra: {}
run:
  dir: run
checkpoint:
  every: null
  every_minutes: 30.0
  keep: 2
  keep_best: false
  staging_mb: auto
  init_from: base
  init_moments: false
  init_step_count: true
  branch_from: null
  allow_new_data: false
eval:
  every: null
  per_epoch: null
  metric: eval_loss
  mode: min
  patience: null
  prompts: []
  max_new_tokens: 64
log:
  every: 10
  tensorboard: false
  wandb: null
  name: null
logger: null
callbacks: null
profile:
  steps: 0
  after: 3
