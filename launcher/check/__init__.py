"""`gacc check`: a few updates of the engine, each beside plain PyTorch."""
