"""Giving the stacked experts of a `transformers` model gacc's grouped products, through that library's interface."""

import importlib
from typing import Any

from torch import nn

from gacc.launcher.model import experts

NAME = "gacc"


def enable(config: Any) -> Any:
    """Makes the models that are built from `config` run their experts on gacc's grouped products. Returns it."""
    importlib.import_module("transformers.integrations.moe").ExpertsInterface.register(NAME, experts.run)
    config._experts_implementation = NAME
    return config


def modules(model: nn.Module) -> list[nn.Module]:
    """The modules of stacked experts, in order. Each is called with the tokens, `top_k_index` and `top_k_weights`."""
    return list(experts.find(model).values())
