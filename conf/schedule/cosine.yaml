# Warm-up, then half a cosine down to min_lr
_target_: gacc.launcher.strategies.schedule.Cosine
