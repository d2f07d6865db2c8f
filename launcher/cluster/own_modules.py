"""Giving a lone rank, which goes on in its own process, the user's modules as a new process would find them."""

import random
import sys
from collections.abc import Iterator, Set
from pathlib import Path
from types import ModuleType

from gacc.launcher.config import plugins


def forget_used(imported_before: Set[str]) -> None:
    """Has the user's modules imported again, if a global of theirs holds something that the failed start has used.

    Otherwise they stay, since a module that registers a name, as with `transformers`, may not run twice.
    """
    own = {name: module for name, module in sys.modules.copy().items() if name not in imported_before and _is_own(name)}
    if any(map(_holds_state, own.values())):
        for name in own:  # All of them, since one may hold another.
            del sys.modules[name]


def _is_own(name: str) -> bool:
    """Whether a module's package lies directly in the working directory or a `--config-dir` folder."""
    top = name.partition(".")[0]
    spec = getattr(sys.modules.get(top), "__spec__", None)
    if top == "gacc" or spec is None:
        return False
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return any(Path(place).parent.resolve() in plugins.module_folders() for place in places)


def _holds_state(module: ModuleType) -> bool:
    """Whether it or one of its classes has a model, a random generator or an iterator."""
    import numpy as np
    import torch

    kinds = torch.nn.Module, torch.Generator, np.random.Generator, np.random.RandomState, random.Random, Iterator
    values = list(vars(module).values())
    classes = [value for value in values if isinstance(value, type) and value.__module__ == module.__name__]
    values += [value for kind in classes for value in vars(kind).values()]
    return any(isinstance(value, kinds) for value in values)
