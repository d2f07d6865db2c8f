"""The typed schema, and composing and checking a config. Only building a `_target_` imports torch."""
