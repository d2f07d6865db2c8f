"""What the backbones of gacc's own models share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from gacc.launcher.errors import InputError
from gacc.launcher.model import meta
from gacc.launcher.model.first_weights import Initialise, Start
from gacc.launcher.task import Batch
from gacc.recipes.backbones import stack
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.cache import ROWS, KeysAndValues
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.backbones.shape import Shape, require_room
from gacc.recipes.backbones.spec import ModelSpec, Workload
from gacc.recipes.backbones.stack import Costs, Stack
from gacc.recipes.backbones.stage import Stage
from gacc.recipes.hub.model_config import NewConfig
from gacc.recipes.hub.overrides import listed, value_of
from gacc.recipes.hub.source import Pretrained

ShapeT = TypeVar("ShapeT", bound=Shape)

INIT_STD = 0.02


class NativeBackbone(Backbone, Generic[ShapeT]):
    """A family whose model is a `Stack`. It gets the meta build, packing and pipelines from this class."""

    is_native = True
    cached_rows = ROWS
    _stored: Mapping[str, Start] = MappingProxyType({})
    """The tensors of `model.pretrained` that the last build found, by the names of their parameters."""

    @abstractmethod
    def new_shape(self, spec: ModelSpec) -> ShapeT:
        """The shape that the `model` keys give."""

    @abstractmethod
    def read_shape(self, source: Pretrained) -> ShapeT:
        """The shape in the files of `model.pretrained`, checked against the `model` keys."""

    def overridden_shape(self, shape: ShapeT) -> ShapeT:
        """A shape from `new_shape`, with the keys of `model.config`."""
        raise self.overrides[0].error("this model has no config.json. Leave the key out.")

    def new_config(self, keys: dict[str, Any], sizes: Mapping[str, str]) -> NewConfig:
        """The config of a model with no `model.pretrained`. `sizes` maps its keys to those of `model` that set them."""
        for override in self.overrides:
            if override.name in sizes:
                raise override.error(f"with no model.pretrained, model.{sizes[override.name]} sets that.")
            if override.name in ("vocab_size", "bos_token_id", "eos_token_id"):
                raise override.error("with no model.pretrained, the tokenizer gives that. Leave it out.")
        return NewConfig(keys, self.overrides, self.overridden)

    @abstractmethod
    def make(self, shape: ShapeT, spec: ModelSpec) -> Stack: ...

    @abstractmethod
    def find_stored(self, source: Pretrained, model: Stack, spec: ModelSpec) -> Mapping[str, Start]:
        """Where the files hold each parameter. Those that are left out get `random_start`."""

    @abstractmethod
    def costs(self, model: Stack, workload: Workload) -> Costs: ...

    def random_start(self, name: str, shape: tuple[int, ...]) -> Start:
        return usual_start(name, shape, self.init_std)

    @property
    def init_std(self) -> float:
        return float(value_of(self.overrides, "initializer_range", INIT_STD))

    @cached_property
    def stored_shape(self) -> ShapeT | None:
        return None if self.source is None else self.read_shape(self.source)

    def shape(self, spec: ModelSpec) -> ShapeT:
        if self.stored_shape is not None:
            return replace(self.stored_shape, vocab_size=spec.vocab_size)
        shape = self.new_shape(spec)
        if not self.overrides:
            return shape
        shape = self.overridden_shape(shape)
        if spec.seq_len > shape.longest_sequence:
            raise InputError(
                f"data.seq_len={spec.seq_len}, but with {listed(self.overrides)} the model has "
                f"{shape.longest_sequence} positions. Change one of them."
            )
        return shape

    def fitted_length(self, seq_len: int) -> int:
        if self.stored_shape is None:
            return seq_len
        return min(seq_len, self.stored_shape.longest_sequence)

    def stored_vocab_size(self, seq_len: int) -> int | None:
        if self.stored_shape is None:
            return None
        require_room(seq_len, self.stored_shape.longest_sequence, self.keys.pretrained)
        return self.stored_shape.vocab_size

    def require_valid(self, spec: ModelSpec) -> None:
        self.shape(spec)

    def blank(self, spec: ModelSpec) -> Stack:
        return self.make(self.shape(spec), spec)

    def build(self, spec: ModelSpec, initialise: Initialise) -> Stack:
        return meta.build(lambda: self._on_meta(spec), initialise)

    def _on_meta(self, spec: ModelSpec) -> Stack:
        with torch.device("meta"):  # There are no buffers, so not even one tensor need be allocated.
            model = self.blank(spec)
        if self.source is not None:  # Every rank refuses bad files here, whichever tensors it goes on to read.
            self._stored = self.find_stored(self.source, model, spec)
            self.source.save_settings(spec.vocab_size)
        return model

    def initialise(self, name: str, shape: tuple[int, ...]) -> Start:
        if name in self._stored:
            return self._stored[name]
        return self.random_start(name, shape)

    def blocks(self, model: Stack) -> list[nn.Module]:
        return list(model.layers().blocks)

    def stages(self, model: Stack, count: int, workload: Workload) -> Sequence[Stage]:
        return stack.split(model, count, self.costs(model, workload))

    def width(self, model: Stack) -> int:
        return model.shape.hidden

    def outputs(self, model: Stack, batch: Batch) -> Outputs:
        def final_hidden(own: Batch) -> Tensor:
            fields = {name: own[name] for name in stack.FIELDS if name in own}
            hidden: Tensor = model(own["tokens"], project=False, **fields)
            return hidden

        return model.outputs(final_hidden, batch)

    def new_cache(self) -> KeysAndValues:
        return KeysAndValues()

    def flops_per_token(self, model: Stack, workload: Workload) -> float:
        costs = self.costs(model, workload)
        return (model.shape.layers - 1) * costs.block + costs.last_block + costs.head

    def signature(self, spec: ModelSpec) -> dict[str, str]:
        return {"model.heads": str(self.shape(spec).heads)}


def usual_start(name: str, shape: tuple[int, ...], std: float) -> Start:
    """A parameter's first values: normal for a matrix, 0 for a bias, and 1 for a norm's weight."""
    if len(shape) > 1:
        return Normal(0.0, std, validate_args=False)
    return 1.0 if name.endswith("weight") else 0.0
