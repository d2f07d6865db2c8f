# A fixed loss scale
_target_: gacc.launcher.strategies.scaler.StaticScaler
