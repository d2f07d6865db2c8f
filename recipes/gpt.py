"""The next-token task."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gacc.launcher.checkpoint.lazy_state import LazyState, LazyTensor
from gacc.launcher.errors import InputError
from gacc.launcher.model.first_weights import Start
from gacc.recipes.backbones import layers
from gacc.recipes.backbones.conversion import State
from gacc.recipes.backbones.gpt.format import GPT2
from gacc.recipes.backbones.gpt.model import NORM_EPS, POSITIONS, Gpt
from gacc.recipes.backbones.native_task import NativeTask
from gacc.recipes.backbones.shape import Shape, from_keys
from gacc.recipes.backbones.stack import Costs
from gacc.recipes.data.corpus import Style


class GptTask(NativeTask):
    format = GPT2
    name = "GPT causal LM"
    style: Style = "causal"

    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        bias: bool | None = None,
        *,
        init_run: Path | None = None,
    ) -> None:
        """Gives linear layers and norms biases if `bias` is true. By default only a pretrained model has them."""
        super().__init__(model, data, run_dir, init_run=init_run)
        if not isinstance(bias, bool | None):
            raise InputError(f"task.bias cannot be {bias!r}. Valid: true, false, null.")
        if bias is False and self.source:
            raise self.source.error("it has biases, and task.bias=false. Leave task.bias out.")
        self.bias = bool(bias)

    def new_shape(self, vocab_size: int) -> Shape:
        return from_keys(self.keys, vocab_size, max(POSITIONS, self.data.seq_len), NORM_EPS, self.bias)

    def build(self, shape: Shape) -> Gpt:
        return Gpt(shape)

    def random_start(self, name: str, shape: tuple[int, ...]) -> Start:
        if name.endswith((".out.weight", ".down.weight")):  # The residual stream starts at one size at any depth.
            return layers.start(name, shape, layers.INIT_STD / math.sqrt(2 * self.shape().layers))
        return layers.start(name, shape)

    def costs(self, shape: Shape) -> Costs:
        block = shape.block_flops(keys=(self.data.seq_len + 1) / 2)
        return Costs(block, block, 6 * shape.hidden * shape.vocab_size)

    def export_settings(self) -> dict[str, Any]:
        return {"architectures": ["GPT2LMHeadModel"]}

    def export(self, state: State, folder: Path) -> None:
        """Exports the model, with zeros for any biases that it lacks: GPT-2 in `transformers` always has them."""
        lazy = LazyState.of(state)
        zeros = {
            name.removesuffix("weight") + "bias": LazyTensor.of(torch.zeros(len(x.like), dtype=x.like.dtype))
            for name, x in lazy.tensors.items()
            if name.startswith(("blocks.", "head.norm.")) and name.endswith(".weight")
        }
        super().export(replace(lazy, tensors={**zeros, **lazy.tensors}), folder)
