"""The command, its config, and the training loop that it assembles."""
