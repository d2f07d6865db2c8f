"""The ranks that a model is split among."""

import contextlib
from collections.abc import Iterator
from typing import Self

from torch import nn

from gacc.launcher.distributed.mesh import TOKENS, Mesh
from gacc.ops.torch_private import current_backward_id

_ACTIVATIONS = -2
"""The index of the communicators. On shared ones, an exchange would wait behind the buckets' transfers."""
_ATTRIBUTE = "parallel_groups"


class Groups:
    def __init__(self, mesh: Mesh) -> None:
        self.context = mesh.group("context", communicator=_ACTIVATIONS)
        self.tensor = mesh.group("tensor", communicator=_ACTIVATIONS)
        self.tokens = mesh.group(*TOKENS, communicator=_ACTIVATIONS)
        """The ranks of both those axes, in the order of their slices of a row."""
        self.expert = mesh.group("expert", communicator=_ACTIVATIONS)
        self._in_sliced_forward = False

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a model runs on the same ranks."""
        return self

    @contextlib.contextmanager
    def slicing(self) -> Iterator[None]:
        """Encloses a forward in which each rank has a slice of the tokens. In any other, each has all of them."""
        self._in_sliced_forward = True
        try:
            yield
        finally:
            self._in_sliced_forward = False

    @property
    def is_sliced(self) -> bool:
        """Whether the running layer has a slice of the tokens. Only sliced forwards run again in backward."""
        return self._in_sliced_forward or current_backward_id() != -1

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self


def slicing_tokens_of(model: nn.Module) -> Groups | None:
    """A model's groups, if ranks split its tokens."""
    groups: Groups | None = vars(model).get(_ATTRIBUTE)
    return groups if groups is not None and groups.tokens.size > 1 else None
