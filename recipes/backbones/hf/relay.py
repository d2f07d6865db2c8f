"""Getting a batch's packing to the layers of a `transformers` model that does not pass keywords down to them.

The model and each block hold the packing while they run. A block gets it as an argument, so it has it again when
backward recomputes the block, whichever batch has run since.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from gacc.recipes.backbones.packing import Packing

current: Packing | None = None
"""The packing of the row that the running model or block was given."""


@contextlib.contextmanager
def holding(packing: Packing | None) -> Iterator[None]:
    global current
    before = current
    current = packing
    try:
        yield
    finally:
        current = before


def install(modules: Iterable[nn.Module]) -> None:
    """Makes each module take the `packing` keyword, and hold it for the layers inside."""
    for module in modules:
        if "forward" in vars(module):
            continue
        parameters = inspect.signature(module.forward).parameters.values()
        takes_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        vars(module)["forward"] = functools.partial(_forward, module, takes_keywords)
        supply(module)


def supply(module: nn.Module) -> None:
    """Adds the `packing` keyword to each call of a module in a packed forward."""
    module.register_forward_pre_hook(_add_packing, with_kwargs=True)


def _add_packing(_: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    return None if current is None else (args, {"packing": current} | options)


def _forward(module: nn.Module, takes_keywords: bool, /, *args: Any, **options: Any) -> Any:
    packing = options.get("packing") if takes_keywords else options.pop("packing", None)
    with holding(packing):
        return type(module).forward(module, *args, **options)
