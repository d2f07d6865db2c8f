# AdamW's step, rescaled for each tensor: for large batches
_target_: gacc.ops.optimizers.Lamb
