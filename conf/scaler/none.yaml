# No loss scaling
_target_: gacc.launcher.strategies.scaler.NoScaler
