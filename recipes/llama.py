"""The next-token task: on gacc's own Llama where that computes the model, else on the one in `transformers`."""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from gacc.launcher.checkpoint.lazy_state import LazyState
from gacc.launcher.errors import InputError
from gacc.launcher.model import meta
from gacc.launcher.model.first_weights import Start
from gacc.launcher.task import Batch
from gacc.ops import fused
from gacc.recipes.backbones.attention import Packing
from gacc.recipes.backbones.llama import config, stages
from gacc.recipes.backbones.llama.model import Llama, accuracy
from gacc.recipes.backbones.llama.shape import Shape, from_keys
from gacc.recipes.backbones.llama.weights import EMBEDDING, HEAD, spelling, stored_tensors
from gacc.recipes.backbones.shape import require_agreement, require_room
from gacc.recipes.data.corpus import Style
from gacc.recipes.hf import HfTask
from gacc.recipes.hub import config_file
from gacc.recipes.hub.original import Original, Spelling
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import StoredTensor, grown
from gacc.recipes.task import TextTask

log = logging.getLogger(__name__)


def causal_lm(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    run_dir: Path | None = None,
    tie_embeddings: bool | None = None,
    rope_theta: float | None = None,
    *,
    init_run: Path | None = None,
) -> TextTask:
    """A `LlamaTask`, or an `HfTask` if `model.pretrained` has a setting that the native model does not know."""
    native = LlamaTask(model, data, run_dir, tie_embeddings, rope_theta, init_run=init_run)
    return native if is_native(native) else HfTask(model, data, run_dir, init_run=init_run)


def is_native(task: "LlamaTask", warn: bool = True) -> bool:
    """Whether gacc's own model computes the task's `model.pretrained`. If not, `transformers` must be there."""
    try:
        if task.source:
            config.read(task.source)
    except config.Unsupported as error:
        if find_spec("transformers") is None:
            raise InputError(f"{error.problem}. To train it through transformers: pip install transformers.") from None
        if warn:
            log.warning("%s. It is trained through transformers, as under +recipe=hf.", error.problem)
        return False
    return True


class LlamaTask(TextTask):
    style: Style = "causal"

    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        tie_embeddings: bool | None = None,
        rope_theta: float | None = None,
        *,
        init_run: Path | None = None,
    ) -> None:
        """Takes the head's tying and the rotary base for a model with no `model.pretrained`."""
        super().__init__(model, data, run_dir, init_run=init_run)
        if not isinstance(tie_embeddings, bool | None):
            raise InputError(f"task.tie_embeddings cannot be {tie_embeddings!r}. Valid: true, false, null.")
        if rope_theta is not None and not (isinstance(rope_theta, int | float) and 1 < rope_theta < math.inf):
            raise InputError(f"task.rope_theta cannot be {rope_theta!r}. Valid: a number above 1, or null.")
        for key, value in {"tie_embeddings": tie_embeddings, "rope_theta": rope_theta}.items():
            if self.source and value is not None:
                raise self.source.error(f"its config.json decides task.{key}. Leave that key out, or set it to null.")
        self.tie_embeddings, self.rope_theta = tie_embeddings, rope_theta

    def shape(self, estimate: bool = False) -> Shape:
        """The model's sizes. With `estimate` no text is read: no tokenizer is trained, and no vocabulary grows."""
        if self.source is None:
            size = self.corpus.vocab_size_hint() if estimate else self.corpus.tokenizer.size
            return from_keys(self.keys, size, self.data.seq_len, self.tie_embeddings, self.rope_theta)
        shape = config.read(self.source)
        require_agreement(self.keys, shape.layers, shape.hidden, shape.heads, shape.kv_heads, shape.ffn)
        require_room(self.data.seq_len, _positions(shape), self.source.name)
        return replace(
            shape,
            vocab_size=shape.vocab_size if estimate else self.grown(shape.vocab_size),
            dropout=shape.dropout if self.keys.dropout is None else self.keys.dropout,
        )

    def fitted_length(self, source: Pretrained, seq_len: int) -> int:
        return min(seq_len, _positions(config.read(source)))

    def vocab_size(self) -> int:
        return self.shape().vocab_size

    def title(self) -> str:
        kind, shape = self.source.config["model_type"] if self.source else "llama", self.shape()
        return (
            f"{kind} causal LM, {shape.layers} layers x {shape.hidden}, {shape.heads} heads on {shape.kv_heads}, "
            f"feed-forward {shape.ffn}, {'tied' if shape.tied else 'untied'} head"
        )

    def describe(self) -> dict[str, str]:
        shape = self.shape()
        scaling = "" if shape.rope.scaling() is None else f" with {shape.rope.rope_type} scaling"
        window = f"; a window of {shape.window:,} in {sum(shape.sliding)} layers" if any(shape.sliding) else ""
        return super().describe() | {"attention": f"rotary base {shape.rope.rope_theta:,.0f}{scaling}{window}"}

    def signature(self) -> dict[str, str]:
        shape = self.shape()
        return super().signature() | {
            "model.heads": str(shape.heads),
            "task.rope_theta": f"{shape.rope.rope_theta:.12g}",
            "rope_scaling": json.dumps(shape.rope.scaling(), sort_keys=True),
        }

    def blank_model(self) -> Llama:
        return Llama(self.shape(estimate=True))

    def model(self) -> Llama:
        shape = self.shape()
        self._stored  # noqa: B018  (Every rank refuses bad files here, whichever tensors it goes on to read.)
        if self.source:
            self.source.save_settings(shape.vocab_size)
        return meta.build(lambda: _on_meta(shape), self.initialise)

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        return stored_tensors(self.source, self.shape(estimate=True)) if self.source else {}

    @cached_property
    def _init_std(self) -> float:
        return self.shape(estimate=True).init_std

    def initialise(self, name: str, shape: tuple[int, ...]) -> Start:
        if stored := self._stored.get(name):
            return grown(stored, shape[0]) if name in (EMBEDDING, HEAD) else stored
        if len(shape) > 1:
            return Normal(0.0, self._init_std, validate_args=False)
        return 0.0 if name.endswith(".bias") else 1.0

    def blocks(self, model: Llama) -> list[nn.Module]:
        return list(model.model.layers)

    def loss(self, model: Llama, batch: Batch) -> Tensor:
        loss: Tensor = model(batch["tokens"], batch["labels"], Packing.of(batch), batch.get("positions"))
        return loss

    def metrics(self, model: Llama, batch: Batch) -> dict[str, Tensor]:
        return accuracy(_states(model, batch), model.lm_head, batch["labels"])

    def next_tokens(self, model: Llama, batch: Batch) -> Tensor:
        return fused.linear_argmax(_states(model, batch), model.lm_head)

    def flops_per_token(self, model: Llama) -> float:
        length, predicted = self.workload()
        return model.shape.layers * model.shape.block_flops(length) + predicted * model.shape.head_flops()

    def stages(self, model: Llama, count: int) -> list[nn.Module]:
        return stages.split(model, count, *self.workload())

    def export(self, state: Mapping[str, Tensor], folder: Path) -> None:
        shape, lazy = self.shape(), LazyState.of(state)
        if shape.tied and not lazy.ties(HEAD, EMBEDDING):  # A merged adapter on the head unties it.
            shape = replace(shape, tied=False)
        tied = [HEAD] if shape.tied else []
        if self.source is None:
            lazy.without(tied).save(folder)
        else:
            original = Original(self.source)
            vocabulary = self.shape(estimate=True).vocab_size, shape.vocab_size
            original.completed(lazy, tied, self._spelling(original), vocabulary).save(folder)
        config_file.write(folder, config.written(shape, self.source), lazy.tensors[EMBEDDING].like.dtype)
        self.complete_export(folder)

    def keep_source(self, with_weights: bool) -> None:
        self._export().keep(lambda original: self._spelling(original).unused, with_weights)

    def _spelling(self, original: Original) -> Spelling:
        keeps_head = config_file.has_architecture(original.source.config, config.architecture(original.source))
        return spelling(original.names, self.shape(estimate=True), keeps_head)


def _positions(shape: Shape) -> int:
    return max(shape.positions, shape.rope.reach())


def _states(model: Llama, batch: Batch) -> Tensor:
    states: Tensor = model.model(batch["tokens"], Packing.of(batch), batch.get("positions"))
    return states


def _on_meta(shape: Shape) -> Llama:
    """A Llama has no buffers, so not even one tensor need be allocated to describe it."""
    with torch.device("meta"):
        return Llama(shape)
