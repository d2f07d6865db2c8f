# A loss scale that backs off on overflow and grows back
_target_: gacc.launcher.strategies.scaler.DynamicScaler
