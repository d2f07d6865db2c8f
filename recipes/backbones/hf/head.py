"""Running a language model short of its vocabulary projection, so that a loss can take that in chunks.

The head returns a stand-in for its logits, which notes a scale and a soft cap that the model applies to it. Any other
use, such as a slice, gets the real logits instead, so the model's result is always its own.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gacc.ops import fused, torch_private
from gacc.ops.cross_entropy import UNSCALED, Scaling
from gacc.recipes.backbones.rows import pick

_PRODUCTS = (Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul)
_QUOTIENTS = (Tensor.div, Tensor.__truediv__, torch.div)
_TANHS = (Tensor.tanh, torch.tanh)


class PendingLogits(Tensor):
    """A stand-in for `head(hidden)` under `scaling`, which is computed only if something uses it."""

    head: nn.Linear
    hidden: Tensor
    scaling: Scaling
    computed: Tensor | None
    _project: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls, head: nn.Linear, hidden: Tensor, project: Callable[[], Tensor], scaling: Scaling = UNSCALED
    ) -> "PendingLogits":
        self = torch_private.make_wrapper(cls, (*hidden.shape[:-1], head.out_features), device=hidden.device)
        self.head = head
        self.hidden = hidden
        self.scaling = scaling
        self.computed = None
        self._project = project
        return self

    def compute(self) -> Tensor:
        if self.computed is None:
            self.computed = self._project()
        return self.computed

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # A loss widens its logits in any case, so these two do not count as a use.
        if func in (Tensor.float, Tensor.contiguous) and not kwargs and args[0].computed is None:
            pending = args[0]
            project = pending._project
            pending._project = lambda: func(project())
            return pending
        if args and isinstance(args[0], cls) and args[0].computed is None and not kwargs:
            pending, *others = args
            scaling = _followed_by(pending.scaling, func, others)
            if scaling is not None:
                project = pending._project
                return cls(pending.head, pending.hidden, lambda: func(project(), *others), scaling)
        args, kwargs = torch_private.tree_map_only(cls, cls.compute, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def _followed_by(scaling: Scaling, func: Any, arguments: Sequence[Any]) -> Scaling | None:
    """The scaling that also takes one more step. None if no scaling can."""
    factor, cap = scaling
    if func in _TANHS and cap is None:
        return Scaling(factor, 1.0)
    if len(arguments) != 1 or type(arguments[0]) not in (int, float) or not 0 < arguments[0] < math.inf:
        return None
    if func not in (*_PRODUCTS, *_QUOTIENTS):
        return None
    step = arguments[0] if func in _PRODUCTS else 1 / arguments[0]
    return Scaling(factor * step, None if cap is None else cap * step)


def plain_head(model: Any) -> nn.Linear | None:
    """The model's output layer, if a call is just `F.linear`, with any token rows, and it is in no block."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or not fused.is_plain_linear(head) or torch_private.has_hooks(head):
        return None
    # Compiled and recomputed blocks have a `forward` of their own, which may run again without the stand-in.
    return head if _is_reached(head, model) else None


def _is_reached(head: nn.Module, module: nn.Module) -> bool:
    """Whether `head` lies in `module`, outside its module lists and any module whose `forward` was replaced."""
    if module is head:
        return True
    if isinstance(module, nn.ModuleList) or "forward" in vars(module):
        return False
    return any(_is_reached(head, child) for child in module.children())


@contextlib.contextmanager
def postponed(head: nn.Linear) -> Iterator[None]:
    """Makes a head return `PendingLogits`, unless the model calls it under a grad mode or an autocast of its own."""
    replaced = vars(head).get("forward")
    forward = head.forward
    modes_outside = _modes()

    def stand_in(hidden: Tensor) -> Tensor:
        if _modes() != modes_outside:
            return forward(hidden)
        project = torch.set_grad_enabled(torch.is_grad_enabled())(forward)
        return PendingLogits(head, hidden, lambda: project(hidden))

    vars(head)["forward"] = stand_in
    try:
        yield
    finally:
        del vars(head)["forward"]
        if replaced is not None:
            vars(head)["forward"] = replaced


@dataclass
class Narrowing:
    happened: bool = False


@contextlib.contextmanager
def narrowed(model: Any, shape: torch.Size, indices: Tensor) -> Iterator[Narrowing]:
    """Gives the head, whatever it is, only the rows at `indices`, if its input has tokens of that shape."""
    narrowing = Narrowing()

    def narrow(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if len(inputs) != 1 or inputs[0].shape[:-1] != shape:
            return None
        narrowing.happened = True
        return (pick(inputs[0], indices)[None],)

    head = model.get_output_embeddings()
    if not (isinstance(head, nn.Module) and _is_reached(head, model)):
        yield narrowing
        return
    with head.register_forward_pre_hook(narrow):
        yield narrowing


@contextlib.contextmanager
def recording_hidden(model: Any) -> Iterator[list[Tensor]]:
    """Collects the final hidden states from each call of the model's body."""
    recorded = []

    def record(_: nn.Module, inputs: object, output: object) -> None:
        hidden = getattr(output, "last_hidden_state", None)
        if isinstance(hidden, Tensor):
            recorded.append(hidden)

    with model.base_model.register_forward_hook(record):
        yield recorded


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
