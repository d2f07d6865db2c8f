# A fixed rate, with no warm-up unless asked
_target_: gacc.launcher.strategies.schedule.Constant
