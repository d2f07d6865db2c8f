"""The root config, the config groups and the recipes, as YAML."""

TASK_SETTINGS = "gacc.recipes.settings:SETTINGS"
"""What declares the sections `model` and `data`. As with a `_target_`, the launcher knows it only by this name."""

TASK_BASE = "gacc.recipes.task:TextTask"
"""The base class of the shipped tasks. A subclass's `**kwargs` are taken to go to its parent."""

MODEL_CARD = "gacc.recipes.export.card.page:model_card"
"""What writes an export's README.md. It knows the sections `model` and `data`, which the launcher does not."""
