# Muon for the matrices inside the blocks, and AdamW for all else
_target_: gacc.ops.optimizers.Muon
