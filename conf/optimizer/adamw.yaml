# Adam with decoupled weight decay
_target_: gacc.ops.optimizers.AdamW
