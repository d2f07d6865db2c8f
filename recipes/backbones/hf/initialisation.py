"""The first values that a model's own `_init_weights` gives a parameter, found for one parameter at a time."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal, Uniform
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only

from gacc.launcher.model.first_weights import Start, seeded
from gacc.recipes.backbones.hf.slices import Computed
from gacc.recipes.backbones.hf.traced import Untraceable, aten

_OVERWRITES: dict[object, Any] = {
    aten.normal_.default: lambda mean=0.0, std=1.0: Normal(mean, std, validate_args=False),
    aten.uniform_.default: lambda low=0.0, high=1.0: Uniform(low, high, validate_args=False),
    aten.fill_.Scalar: float,
    aten.zero_.default: float,
}
"""The operations that give every element one distribution, and how to describe it from their arguments."""


class _NeedsValues(BaseException):
    pass


class _Describing(TorchDispatchMode):
    """Notes the last distribution that a tensor is overwritten with, and leaves its memory untouched."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tensor = tensor
        self.start: Start | None = None

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if op.is_view or not tree_any_only(Tensor, self._is_watched, (args, kwargs)):
            return op(*args, **kwargs or {})
        if op not in _OVERWRITES or args[0].numel() != self._tensor.numel():
            self.start = None
            raise _NeedsValues
        self.start = _OVERWRITES[op](*args[1:])
        return args[0]

    def _is_watched(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() is self._tensor.untyped_storage()


class Initialiser:
    """Describes each parameter's first values, as a function of the seed, its name and an element's index."""

    def __init__(self, skeleton: Any, seed: int) -> None:
        """`skeleton` is a copy of the model on the meta device, which nothing else uses."""
        self._skeleton, self._seed = skeleton, seed
        self._checked: set[object] = set()

    def start(self, name: str, like: Tensor, constructed: Tensor) -> Start:
        """A distribution or a number if all elements start alike, and else a source that draws the whole tensor.

        What `_init_weights` leaves alone keeps any values that `constructed` has, with zeros for added tokens.
        """
        name = self._skeleton.all_tied_weights_keys.get(name, name)
        tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        describing = _Describing(tensor)
        with contextlib.suppress(_NeedsValues), describing:
            self._initialise(name, tensor)
        if describing.start is not None:
            return describing.start
        draw = partial(self._draw, name, like.shape, like.dtype)
        if (kind := tuple(part for part in name.split(".") if not part.isdigit())) not in self._checked:
            if draw().isnan().any():
                if constructed.is_meta:
                    raise Untraceable(f"only its constructor initialises {name}")
                return F.pad(constructed.detach().view(-1), (0, like.numel() - constructed.numel())).view(like.shape)
            self._checked.add(kind)
        return Computed(draw)

    def _draw(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._initialise(name, torch.full(shape, torch.nan, dtype=dtype, device="cpu"))

    @torch.no_grad()
    def _initialise(self, name: str, tensor: Tensor) -> Tensor:
        """Runs `_init_weights` on a parameter's module and then on each above it, with `tensor` in its place."""
        *path, attribute = name.split(".")
        modules = [self._skeleton.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
        parameters = modules[0]._parameters
        placeholder, parameters[attribute] = parameters[attribute], nn.Parameter(tensor, requires_grad=False)
        try:
            with seeded(self._seed, name):
                for depth, module in enumerate(modules):
                    next(filter(_is_a_model, modules[depth:]))._init_weights(module)
            drawn: Tensor = parameters[attribute].data
            return drawn
        finally:
            parameters[attribute] = placeholder


def _is_a_model(module: Any) -> bool:
    """Whether a module is a `PreTrainedModel`, which initialises the modules inside it."""
    return hasattr(module, "save_pretrained")
