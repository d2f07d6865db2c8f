# Dynamic in fp16, and none in any other precision
_target_: gacc.launcher.strategies.scaler.auto
