# Warm-up, then a polynomial down to min_lr
_target_: gacc.launcher.strategies.schedule.Poly
