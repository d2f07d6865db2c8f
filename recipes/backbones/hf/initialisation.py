"""The first values that a model's own `_init_weights` gives a parameter, found for one parameter at a time.

To draw only its own slice of a parameter, a rank needs the distribution, such as a normal with a deviation of 0.02.
`transformers` has no table of those: each model's `_init_weights` is code that calls `normal_` and the like. On meta
tensors that code leaves no trace, and on real ones every rank would draw every tensor whole. So `_Describing` watches
the calls, and skips them.

This fails closed. A parameter is described only if the code does nothing but overwrite all of it with known
distributions. Any other is drawn whole by `_init_weights` itself.
"""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal, Uniform

from gacc.launcher.model.first_weights import Start, seeded
from gacc.ops.torch_private import TorchDispatchMode, own_parameters, tree_leaves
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
    """Stops `_init_weights` at an operation that no distribution describes. An `Exception` might be caught there."""


class _Describing(TorchDispatchMode):
    """Notes the last distribution that a tensor is overwritten with, and leaves its memory untouched."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tensor = tensor
        self.start: Start | None = None

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if op.is_view or not any(map(self.is_watched, tree_leaves((args, kwargs)))):
            return op(*args, **(kwargs or {}))
        if op not in _OVERWRITES or args[0].numel() != self._tensor.numel():
            raise _NeedsValues
        self.start = _OVERWRITES[op](*args[1:])
        return args[0]

    def is_watched(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage() is self._tensor.untyped_storage()


class Initialiser:
    """Describes each parameter's first values, as a function of the seed, its name and an element's index."""

    def __init__(self, skeleton: Any, seed: int) -> None:
        """`skeleton` is a copy of the model on the meta device, which nothing else uses."""
        self._skeleton = skeleton
        self._seed = seed
        self._fully_drawn: set[tuple[str, ...]] = set()
        """The parameters that `_init_weights` is known to fill, by their names without any block's number."""

    def start(self, name: str, like: Tensor, constructed: Tensor) -> Start:
        """A distribution or a number if all elements start alike, and else a source that draws the whole tensor.

        What `_init_weights` leaves alone keeps any values that `constructed` has, with zeros for added tokens.
        """
        name = self._skeleton.all_tied_weights_keys.get(name, name)
        described = self._describe(name, like)
        if described is not None:
            return described

        draw = partial(self._draw, name, like.shape, like.dtype)
        unnumbered = tuple(part for part in name.split(".") if not part.isdigit())
        if unnumbered in self._fully_drawn or not draw().isnan().any():
            self._fully_drawn.add(unnumbered)
            return Computed(draw)

        if constructed.is_meta:
            raise Untraceable(f"only its constructor initialises {name}")
        added_elements = like.numel() - constructed.numel()
        return F.pad(constructed.detach().view(-1), (0, added_elements)).view(like.shape)

    def _describe(self, name: str, like: Tensor) -> Start | None:
        """The distribution or number that all of a parameter's elements start with. None if there is no such."""
        tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu")  # Never written, so it takes no memory.
        describing = _Describing(tensor)
        with contextlib.suppress(_NeedsValues), describing:
            initialised = self._initialise(name, tensor)
            if describing.is_watched(initialised):  # Else the code put another tensor in its place.
                return describing.start
        return None

    def _draw(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A whole parameter, with NaN wherever `_init_weights` writes nothing."""
        return self._initialise(name, torch.full(shape, torch.nan, dtype=dtype, device="cpu"))

    @torch.no_grad()
    def _initialise(self, name: str, tensor: Tensor) -> Tensor:
        """Runs `_init_weights` on a parameter's module and then on each above it, with `tensor` in its place."""
        *path, attribute = name.split(".")
        modules = [self._skeleton]
        for child in path:
            modules.insert(0, modules[0].get_submodule(child))

        parameters = own_parameters(modules[0])  # `setattr` would run the meta build's hook.
        placeholder = parameters[attribute]
        parameters[attribute] = nn.Parameter(tensor, requires_grad=False)
        try:
            with seeded(self._seed, name):
                for index, module in enumerate(modules):
                    nearest_model = next(filter(_is_a_model, modules[index:]))
                    nearest_model._init_weights(module)
            drawn: Tensor = parameters[attribute].data
            return drawn
        finally:
            parameters[attribute] = placeholder


def _is_a_model(module: Any) -> bool:
    """Whether a module is a `PreTrainedModel`, which initialises the modules inside it."""
    return hasattr(module, "save_pretrained")
