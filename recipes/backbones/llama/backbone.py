"""The backbone of gacc's own Llama."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from gacc.launcher.checkpoint.lazy_state import LazyState
from gacc.launcher.errors import InputError
from gacc.launcher.model.first_weights import Start
from gacc.launcher.parallel.groups import Groups
from gacc.launcher.task import Divisible
from gacc.recipes.backbones.backbone import State
from gacc.recipes.backbones.joined import Joined
from gacc.recipes.backbones.llama import config, overrides, parallel
from gacc.recipes.backbones.llama.model import Attention, Llama, Mlp
from gacc.recipes.backbones.llama.shape import LlamaShape
from gacc.recipes.backbones.llama.weights import EMBEDDING, HEAD, spelling, stored_tensors
from gacc.recipes.backbones.native import NativeBackbone
from gacc.recipes.backbones.shape import require_agreement
from gacc.recipes.backbones.spec import ModelSpec, Workload
from gacc.recipes.backbones.stack import Costs, Stack
from gacc.recipes.hub import config_file
from gacc.recipes.hub.model_config import ModelConfig, NewConfig
from gacc.recipes.hub.original import Original, Spelling
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import grown


class LlamaBackbone(NativeBackbone[LlamaShape]):
    styles = ("causal",)

    def __init__(
        self,
        model: Mapping[str, Any],
        run_dir: Path | None = None,
        tie_embeddings: bool | None = None,
        rope_theta: float | None = None,
        *,
        init_run: Path | None = None,
    ) -> None:
        """Takes the head's tying and the rotary base for a model with no `model.pretrained`."""
        super().__init__(model, run_dir, init_run=init_run)
        if not isinstance(tie_embeddings, bool | None):
            raise InputError(f"task.tie_embeddings cannot be {tie_embeddings!r}. Valid: true, false, null.")
        if rope_theta is not None and not (isinstance(rope_theta, int | float) and 1 < rope_theta < math.inf):
            raise InputError(f"task.rope_theta cannot be {rope_theta!r}. Valid: a number above 1, or null.")
        for key, value in {"tie_embeddings": tie_embeddings, "rope_theta": rope_theta}.items():
            if self.source and value is not None:
                raise self.source.error(f"its config.json decides task.{key}. Leave that key out, or set it to null.")
        self.tie_embeddings = tie_embeddings
        self.rope_theta = rope_theta

    @classmethod
    def overridden(cls, source: ModelConfig) -> dict[str, Any]:
        return overrides.overridden(source)

    def overridden_shape(self, shape: LlamaShape) -> LlamaShape:
        return config.read(self._new_config(shape))

    def _new_config(self, shape: LlamaShape) -> NewConfig:
        return self.new_config(config.written(shape, None), overrides.SIZES)

    def new_shape(self, spec: ModelSpec) -> LlamaShape:
        return LlamaShape.from_keys(self.keys, spec.vocab_size, spec.seq_len, self.tie_embeddings, self.rope_theta)

    def read_shape(self, source: Pretrained) -> LlamaShape:
        shape = config.read(source)
        require_agreement(self.keys, shape.layers, shape.hidden, shape.heads, shape.kv_heads, shape.ffn)
        if self.keys.dropout is None:
            return shape
        return replace(shape, dropout=self.keys.dropout)

    def make(self, shape: LlamaShape, spec: ModelSpec) -> Llama:
        return Llama(shape)

    def find_stored(self, source: Pretrained, model: Stack, spec: ModelSpec) -> Mapping[str, Start]:
        stored: dict[str, Start] = {}
        for name, tensor in stored_tensors(source, self.read_shape(source)).items():
            stored[name] = grown(tensor, spec.vocab_size) if name in (EMBEDDING, HEAD) else tensor
        return stored

    @property
    def init_std(self) -> float:
        return super().init_std if self.stored_shape is None else self.stored_shape.init_std

    def divisible(self, model: Llama) -> Divisible:
        return parallel.divisible(model)

    def parallelise(self, model: Llama, groups: Groups, splits_vocabulary: bool = True) -> list[str]:
        return [] if groups.tokens.size == 1 else parallel.install(model, groups, splits_vocabulary)

    def join_layers(self, model: Llama) -> None:
        for module in model.modules():
            if isinstance(module, Attention):
                module.joined = Joined.of(module.q_proj, module.k_proj, module.v_proj)
            elif isinstance(module, Mlp):
                module.joined = Joined.of(module.gate_proj, module.up_proj)

    def token_layers(self, model: Llama) -> Sequence[nn.Module]:
        return model.model.embed_tokens, model.lm_head

    def costs(self, model: Any, workload: Workload) -> Costs:
        shape: LlamaShape = model.shape
        block = shape.block_flops(shape.mean_keys(workload.length))
        return Costs(block, block, 6 * workload.predicted * shape.hidden * shape.vocab_size)

    def title(self, spec: ModelSpec) -> str:
        shape = self.shape(spec)
        kind = self.source.config["model_type"] if self.source else "llama"
        return (
            f"{kind} causal LM, {shape.layers} layers x {shape.hidden}, {shape.heads} heads on {shape.kv_heads}, "
            f"feed-forward {shape.ffn}, {'tied' if shape.tied else 'untied'} head"
        )

    def describe(self, spec: ModelSpec) -> dict[str, str]:
        shape = self.shape(spec)
        line = f"rotary base {shape.rope.rope_theta:,.0f}"
        if shape.rope.scaling() is not None:
            line += f" with {shape.rope.rope_type} scaling"
        if any(shape.sliding):
            line += f"; a window of {shape.window:,} in {sum(shape.sliding)} layers"
        return {"attention": line}

    def signature(self, spec: ModelSpec) -> dict[str, str]:
        """Leaves out what `model.config` sets, so that a run can lengthen the context of another's weights."""
        rope = self.shape(spec).rope
        sets_theta, sets_scaling = overrides.changes_rope(self.overrides)
        signature = super().signature(spec)
        if not sets_theta:
            signature["task.rope_theta"] = f"{rope.rope_theta:.12g}"
        if not sets_scaling:
            signature["rope_scaling"] = json.dumps(rope.scaling(), sort_keys=True)
        return signature

    def export(self, spec: ModelSpec, state: State, folder: Path) -> None:
        shape = self.shape(spec)
        lazy = LazyState.of(state)
        if shape.tied and not lazy.ties(HEAD, EMBEDDING):  # A merged adapter on the head unties it.
            shape = replace(shape, tied=False)
        tied = [HEAD] if shape.tied else []
        source: ModelConfig | None = self.source
        if self.source is None:
            if self.overrides:
                source = self._new_config(self.new_shape(spec))
            lazy.without(tied).save(folder)
        else:
            original = Original(self.source)
            vocab_sizes = self.read_shape(self.source).vocab_size, shape.vocab_size
            original.completed(lazy, tied, self._spelling(original), vocab_sizes).save(folder)
        config_file.write(folder, config.written(shape, source), lazy.tensors[EMBEDDING].like.dtype)

    def unused_tensors(self, spec: ModelSpec, original: Original) -> Collection[str]:
        return self._spelling(original).unused

    def _spelling(self, original: Original) -> Spelling:
        source = original.source
        keeps_head = config_file.has_architecture(source.config, config.architecture(source))
        return spelling(original.names, self.read_shape(source), keeps_head)
