# Warm-up, the peak rate held, then a straight line down to min_lr over the last decay_steps
_target_: gacc.launcher.strategies.schedule.Wsd
