"""A task's teacher, as a frozen part of its model under a name of its own.

As a part, it is filled, sharded, quantised and split like any frozen weights. By its name, checkpoints, LoRA and the
code that is about the student alone leave it out.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

from gacc.ops.torch_private import own_modules

NAME = "gacc_teacher"
PREFIX = f"{NAME}."


def attach(model: nn.Module, teacher: nn.Module) -> None:
    model.add_module(NAME, teacher.requires_grad_(False).eval())


def of(model: nn.Module) -> nn.Module | None:
    return own_modules(model).get(NAME)


def owns(name: str) -> bool:
    """Whether a tensor of the model is the teacher's."""
    return name.startswith(PREFIX)


@contextlib.contextmanager
def left_out(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model is the student alone."""
    teacher = of(model)
    if teacher is None:
        yield
        return
    del own_modules(model)[NAME]
    try:
        yield
    finally:
        model.add_module(NAME, teacher)
