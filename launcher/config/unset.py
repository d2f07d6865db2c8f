"""Which speed settings the user left to gacc.

A config records each of them with the value that gacc gave it, and a saved config keeps that record as `_unset_`. So a
value that is edited in the file becomes the user's, and a config with no record leaves nothing to gacc.
"""

from collections.abc import Mapping, Set
from operator import attrgetter
from typing import Any

from gacc.launcher.config import keys, saved
from gacc.launcher.config.load import Tree, flatten
from gacc.launcher.config.schema import Config

RECORDED = (
    "cuda_graphs",
    "activation_checkpointing",
    "accumulation.steps",
    "accumulation.micro_batch",
    "accumulation.micro_tokens",
    "sharding.stage",
    "sharding.group_size",
    "sharding.embeddings",
    "sharding.keep_gathered",
    "offload.optimizer",
    "offload.activations",
    "pipeline.stages",
    "parallel.context",
    "parallel.tensor",
    "parallel.expert",
    "checkpoint.staging_mb",
)
"""The keys that gacc may choose. Any other counts as set."""


def is_set(config: Config, key: str) -> bool:
    """Whether the user set `key`: on the command line, in a file of their own, or when they began the run."""
    return key not in config.unset or config.unset[key] != attrgetter(key)(config)


def pinned(config: Config) -> frozenset[str]:
    """Those of `RECORDED` that the user set."""
    return frozenset(key for key in RECORDED if is_set(config, key))


def choose(config: Config, values: Mapping[str, Any]) -> Config:
    """An unchecked copy with values of gacc's own choice, which stay unset."""
    return config.override({**values, "unset": config.unset | dict(values)})


def set_in_saved(tree: Tree) -> set[str]:
    """The keys that a saved config holds as the user's. One of an earlier release has no record, so that is all."""
    values = flatten(tree)
    record = tree.get(keys.UNSET)
    if not isinstance(record, dict):
        record = {}
    return {key for key in RECORDED if key in values and (key not in record or record[key] != values[key])}


def record(tree: Tree, set_by_user: Set[str]) -> Tree:
    """The `_unset_` of a composed tree that has its defaults."""
    return {key: saved.value(tree, key) for key in RECORDED if key not in set_by_user}
