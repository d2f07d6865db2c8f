"""The typed schema, and composing and checking a config. Nothing here imports torch."""
