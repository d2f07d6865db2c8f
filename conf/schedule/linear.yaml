# Warm-up, then a straight line down to min_lr
_target_: gacc.launcher.strategies.schedule.Linear
