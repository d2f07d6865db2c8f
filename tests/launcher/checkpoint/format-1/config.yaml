seed: 0
deterministic: false
device: cpu
precision: fp32
compile: false
activation_checkpointing: false
task:
  _target_: tests.toys.Given
  weights:
  - 1.0
  - -2.0
  - 3.0
  samples:
  - - 1
    - 1.0
    - - 0.5
      - -2.0
      - 1.0
  - - 1
    - 1.0
    - - 0.5
      - -1.0
      - 1.0
  - - 1
    - 1.0
    - - 0.5
      - 0.0
      - 1.0
  - - 1
    - 1.0
    - - 0.5
      - 1.0
      - 1.0
  - - 1
    - 1.0
    - - 0.5
      - 2.0
      - 1.0
model: null
data:
  path: null
  seq_len: 128
  shuffle: true
  workers: 0
train:
  steps: 2
  epochs: null
batch:
  size: 2
accumulation:
  _target_: gacc.launcher.strategies.accumulation.EvenSplit
  steps: auto
  micro_batch: 16
  dtype: fp32
optimizer:
  _target_: gacc.ops.optimizers.Lamb
  lr: 0.1
  no_decay: []
  lr_multipliers: {}
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-06
  weight_decay: 0.01
  always_adapt: true
  master_param_norm: true
schedule:
  _target_: gacc.launcher.strategies.schedule.Constant
  warmup_steps: 0
clip:
  max_norm: 1.0
  after_reduce: true
bucket:
  _target_: gacc.launcher.strategies.buckets.BySize
  size_mb: 0.001
  overlap: true
  reduce_dtype: auto
  direct: true
scaler:
  _target_: gacc.launcher.strategies.scaler.DynamicScaler
  max_skips: 5
  scale: 65536.0
  growth_factor: 2.0
  backoff_factor: 0.5
  growth_interval: 3
  hysteresis: 1
  min_scale: 1.0
  max_scale: 4294967296.0
sharding:
  _target_: gacc.launcher.strategies.sharding.Zero
  stage: 1
  group_size: auto
  overlap: true
groups:
  broadcast: 1
  reduce: 1
  hierarchical: false
  compute_stream: false
ops:
  backend: auto
launch:
  nproc: auto
  timeout_s: 60.0
  max_restarts: 0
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
  dir: tests/launcher/checkpoint/format-1
checkpoint:
  every: null
  every_minutes: 30.0
  keep: 2
  keep_best: false
  init_from: null
  init_moments: false
  allow_new_data: false
eval:
  every: null
log:
  every: 10
