# Gradient descent, with optional momentum
_target_: gacc.ops.optimizers.Sgd
