"""The backbone of gacc's own GPT-2."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gacc.launcher.checkpoint.lazy_state import LazyState, LazyTensor
from gacc.launcher.errors import InputError
from gacc.launcher.model.first_weights import Start
from gacc.recipes.backbones.backbone import State
from gacc.recipes.backbones.converted import ConvertedBackbone
from gacc.recipes.backbones.gpt.format import ALIASES, GPT2
from gacc.recipes.backbones.gpt.model import Gpt
from gacc.recipes.backbones.native import usual_start
from gacc.recipes.backbones.shape import LAYERS, LayerNormShape
from gacc.recipes.backbones.spec import ModelSpec, Workload
from gacc.recipes.backbones.stack import Costs, Stack

NORM_EPS = 1e-5
POSITIONS = 1024


class GptBackbone(ConvertedBackbone):
    styles = ("causal",)
    format = GPT2
    config_aliases = ALIASES

    def __init__(
        self,
        model: Mapping[str, Any],
        run_dir: Path | None = None,
        bias: bool | None = None,
        *,
        init_run: Path | None = None,
    ) -> None:
        """Gives linear layers and norms biases if `bias` is true. By default only a pretrained model has them."""
        super().__init__(model, run_dir, init_run=init_run)
        if not isinstance(bias, bool | None):
            raise InputError(f"task.bias cannot be {bias!r}. Valid: true, false, null.")
        if bias is False and self.source:
            raise self.source.error("it has biases, and task.bias=false. Leave task.bias out.")
        self.bias = bool(bias)

    def new_shape(self, spec: ModelSpec) -> LayerNormShape:
        positions = max(POSITIONS, spec.seq_len)
        return LayerNormShape.from_keys(
            self.keys, vocab_size=spec.vocab_size, positions=positions, norm_eps=NORM_EPS, bias=self.bias
        )

    def make(self, shape: LayerNormShape, spec: ModelSpec) -> Gpt:
        return Gpt(shape)

    def random_start(self, name: str, shape: tuple[int, ...]) -> Start:
        if not name.endswith((".out.weight", ".down.weight")):
            return usual_start(name, shape, self.init_std)
        # These write to the residual stream, which is to start at one size at any depth.
        layers = self.keys.layers or LAYERS
        if self.stored_shape is not None:
            layers = self.stored_shape.layers
        return usual_start(name, shape, self.init_std / math.sqrt(2 * layers))

    def costs(self, model: Stack, workload: Workload) -> Costs:
        shape = model.shape
        block = shape.block_flops(keys=(workload.length + 1) / 2)
        return Costs(block, block, 6 * workload.predicted * shape.hidden * shape.vocab_size)

    def last_position(self, spec: ModelSpec) -> int:
        """A new model has never learnt the positions past `data.seq_len`."""
        return spec.seq_len if self.source is None else self.shape(spec).positions

    def title(self, spec: ModelSpec) -> str:
        shape = self.shape(spec)
        return f"GPT causal LM, {shape.layers} layers x {shape.hidden}, {shape.heads} heads"

    def export_settings(self, spec: ModelSpec) -> dict[str, Any]:
        return {"architectures": ["GPT2LMHeadModel"]}

    def export(self, spec: ModelSpec, state: State, folder: Path) -> None:
        """Exports the model, with zeros for any biases that it lacks: GPT-2 in `transformers` always has them."""
        lazy = LazyState.of(state)
        zeros = {}
        for name, tensor in lazy.tensors.items():
            if name.startswith(("blocks.", "head.norm.")) and name.endswith(".weight"):
                bias = torch.zeros(len(tensor.like), dtype=tensor.like.dtype)
                zeros[name.removesuffix("weight") + "bias"] = LazyTensor.of(bias)
        super().export(spec, replace(lazy, tensors={**zeros, **lazy.tensors}), folder)
