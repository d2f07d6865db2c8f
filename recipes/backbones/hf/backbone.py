"""The backbone of a masked or causal language model from `transformers`."""

import contextlib
import logging
import math
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.io.text import first_line
from gacc.launcher.model.experts import count as count_experts
from gacc.launcher.model.first_weights import Initialise
from gacc.launcher.parallel import exchanges, expert
from gacc.launcher.parallel.groups import Groups, slicing_tokens_of
from gacc.launcher.parallel.tensor import vocabulary
from gacc.launcher.task import Batch, Divisible, Gather, Mixture
from gacc.ops import direct, fused
from gacc.ops.torch_private import FakeTensor
from gacc.recipes.backbones import sliced
from gacc.recipes.backbones.hf import (
    caching,
    dataflow,
    delta_net,
    experts,
    layers,
    packing,
    parallel,
    routers,
    stages,
    trials,
)
from gacc.recipes.backbones.hf.base import SeesLabels, TransformersBackbone
from gacc.recipes.backbones.hf.forward import Forward
from gacc.recipes.backbones.hf.routers import Routers
from gacc.recipes.backbones.outputs import HiddenStates, Outputs
from gacc.recipes.backbones.packing import Packing
from gacc.recipes.backbones.spec import ModelSpec, Workload
from gacc.recipes.backbones.stack import Costs
from gacc.recipes.backbones.stage import Stage
from gacc.recipes.data.corpus import Style

log = logging.getLogger(__name__)


def _token_counts(batch: Batch, groups: Groups | None) -> Tensor | None:
    """How many sequences each of this rank's tokens is a part of. None if each is a part of one."""
    mask = batch.get("mask")
    packed = Packing.of(batch)
    if packed is None or packed.shared is None:
        return mask
    counts = packed.unshared.copies[None]
    if groups is not None:
        counts = exchanges.own_part(groups.tokens, 1, counts)
    return counts if mask is None else counts * mask


class HfBackbone(TransformersBackbone):
    styles = ("causal", "masked")

    _own_attention = ""
    """The name of the model's attention function, while it has gacc's."""
    _has_plain_head: bool | None = None
    """What the trial forward found. Until then each forward finds out for itself."""
    _routers: Routers | None = None
    """Those of the model that was built last."""
    _is_in_stages = False
    """Whether the cache was tried on a pipeline stage."""

    @cached_property
    def style(self) -> Style:
        """The kind of language model that this type is."""
        return self.library().style()

    def require_style(self, style: Style) -> None:
        super().require_style(style)
        if style != self.style:
            raise self.source.error(f"this is a {self.style} language model, and the objective needs a {style} one.")

    # Building.

    def build(self, spec: ModelSpec, initialise: Initialise) -> nn.Module:
        self._has_plain_head = None
        return super().build(spec, initialise)

    def make(self, spec: ModelSpec) -> nn.Module:
        model = self.defer(spec)
        self._install(spec, model)
        return model

    def blank(self, spec: ModelSpec) -> nn.Module:
        model = self.library(spec.seq_len).blank(spec.style, self.blank_config(spec))
        self._install(spec, model)
        return self.without_towers(spec, model)

    def _install(self, spec: ModelSpec, model: nn.Module) -> None:
        """Gives a new model gacc's operations."""
        delta_net.install(model)
        layers.install(model)
        self._enable_packing(spec, model)
        self._routers = Routers(model)

    def try_packing(self, spec: ModelSpec) -> None:
        self._enable_packing(spec, self.skeleton(spec))

    def _enable_packing(self, spec: ModelSpec, model: nn.Module) -> None:
        """Gives the model gacc's attention, if the batches are packed or its own would be wasteful or wrong."""
        self.why_unpackable = None
        self.why_unshared = packing.why_unshared(model) if spec.shares_prefixes else None
        self._own_attention = ""
        if not (spec.packed or packing.has_cap_or_sinks(model)):
            return
        try:
            self._own_attention = packing.enable(model)
        except packing.Unpackable as reason:
            self._give_up_packing(spec, str(reason))

    def _give_up_packing(self, spec: ModelSpec, reason: str) -> None:
        if spec.packed and not spec.ragged:
            raise self.source.error(f"data.mask_documents cannot keep documents apart in it, since {reason}.")
        self.why_unpackable = reason

    def examine(self, spec: ModelSpec, model: nn.Module, rows: Tensor) -> None:
        dtype = direct.compute_dtype(rows.float())
        with routers.taking_logits(model):
            self._examine_rows(spec, model, rows, dtype)
        if self._routers is not None and not self._routers.verify(model, partial(self.call, model, input_ids=rows)):
            raise self.source.error(
                "its balancing loss has a formula that gacc cannot take over a whole update. "
                "Set model.config.output_router_logits=false."
            )
        routers.require_effect(self.source.overrides, self.mixture, routers.why_none(self.text_config))

    def _examine_rows(self, spec: ModelSpec, model: nn.Module, rows: Tensor, dtype: torch.dtype) -> None:
        logits = partial(self.logits, model)
        delta_net.verify(model, logits, rows, dtype)
        if self._own_attention and self.why_unpackable is None:
            try:
                packing.verify(model, logits, rows, self._own_attention, dtype)
            except (packing.Unpackable, InputError, RuntimeError) as error:
                reason = str(error) if isinstance(error, packing.Unpackable) else "it fails on a packed row"
                if slicing_tokens_of(model):
                    raise self._cannot_slice(model, reason) from None
                self._give_up_packing(spec, reason)
                packing.disable(model, self._own_attention)
        if spec.shares_prefixes and self.why_unpackable is None and self.why_unshared is None:
            self.why_unshared = packing.try_sharing(logits, rows, dtype)
        if slicing_tokens_of(model):
            self._examine_slices(model, rows, dtype)
        else:
            self._has_plain_head = isinstance(self.outputs(model, {"tokens": rows}), HiddenStates)
        if self.style == "causal" and trials.sees_later_tokens(logits, rows, trials.rounding(model, dtype)):
            refusal = self.library().refused("lets a token see later ones, so it would read its own labels")
            raise SeesLabels(str(refusal))
        pads = spec.ragged and (not spec.packed or self.why_unpackable is not None)
        if pads and trials.sees_length(logits, rows, dtype):
            raise self.library().refused("gives other logits when a row is padded, so the layout would change the run")

    def _examine_slices(self, model: nn.Module, rows: Tensor, dtype: torch.dtype) -> None:
        """Refuses a model that gives other logits once each rank has only its share of the tokens and the features."""
        packed = Packing.with_lengths([rows.size(1)] * 2, rows.device).fields() | {"tokens": rows.view(1, -1)}
        for batch in {"tokens": rows}, packed:
            expected = self.logits(model, batch).float()
            try:
                found = self.outputs(model, batch).logits().float()
            except (InputError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
                    raise
                raise self._cannot_slice(model, f"it fails when split ({first_line(error)})") from None
            if trials.differ(found, expected, dtype):
                raise self._cannot_slice(model, "it gives other logits when split")

    def _cannot_slice(self, model: nn.Module, reason: str) -> InputError:
        groups = slicing_tokens_of(model)
        assert groups is not None
        axis = "tensor" if groups.tensor.size > 1 else "context"
        return self.source.error(
            f"parallel.{axis} cannot split this {self.source.config['model_type']} model, since {reason}. "
            "Leave the key out, or use sharding.stage=3."
        )

    def token_layers(self, model: Any) -> Sequence[nn.Module | None]:
        return model.get_input_embeddings(), model.get_output_embeddings()

    # Running.

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """The logits as the model's own forward gives them, at the predicted tokens."""
        return self._forward(model, batch).logits(batch)

    def outputs(self, model: nn.Module, batch: Batch) -> Outputs:
        groups = sliced.groups_for(model, batch)
        if groups is not None:
            return self._sliced_outputs(model, batch, groups)
        with self._running(model, batch):
            return self._forward(model, batch).outputs(batch, may_skip_head=self._has_plain_head is not False)

    def _sliced_outputs(self, model: Any, batch: Batch, groups: Groups) -> Outputs:
        head = model.get_output_embeddings()
        may_skip_head = self._has_plain_head is not False
        is_share = may_skip_head and vocabulary.is_split(head)
        with contextlib.ExitStack() as stack:
            if is_share:
                stack.enter_context(vocabulary.own_logits_only(head, groups))
            own_batch = stack.enter_context(self._running(model, batch))
            own = self._forward(model, batch).outputs(own_batch, may_skip_head)
        if isinstance(own, HiddenStates):
            self._has_plain_head = True
            return sliced.outputs(groups, batch, own.hidden, own.layer, own.scaling)
        if isinstance(head, nn.Linear):  # An early pipeline stage has none.
            self._has_plain_head = False
        if is_share:  # The model has made logits after all, and needs those of the whole vocabulary.
            with self._running(model, batch) as own_batch:
                own = self._forward(model, batch).outputs(own_batch, may_skip_head=False)
        return sliced.outputs_of_logits(groups, batch, own)

    def _run_layers(self, model: nn.Module, batch: Batch) -> None:
        """Runs a pipeline stage that has no head."""
        with self._running(model, batch) as own:
            self._forward(model, batch).call(**packing.inputs(own))

    def _forward(self, model: nn.Module, batch: Batch) -> Forward:
        cache: object = batch.get("cache")
        call = partial(self.call, model)
        if isinstance(cache, caching.LibraryCache):
            call = partial(cache.call, model, batch, self._own_attention)
        return Forward(model, call, self.style, self.library().refused)

    @contextlib.contextmanager
    def _running(self, model: nn.Module, batch: Batch) -> Iterator[Batch]:
        """Encloses a forward, and tells the launcher what it has routed. It gives this rank's part of the batch."""
        groups = sliced.groups_for(model, batch)
        is_planned = self.style == "causal" and isinstance(batch["tokens"], FakeTensor)
        with contextlib.ExitStack() as stack:
            if is_planned:
                stack.enter_context(packing.without_causal_mask(model))
            if groups is not None:
                own = stack.enter_context(sliced.running(groups, batch))
                batch = stack.enter_context(parallel.with_positions(model, groups, batch, own))
            if self._routers is not None and self.mixture is not None:
                stack.enter_context(self._routers.watching(model, _token_counts(batch, groups)))
            yield batch

    @property
    def mixture(self) -> Mixture | None:
        return None if self._routers is None else self._routers.mixture

    # Generating.

    def try_cache(self, module: nn.Module, gather: Gather) -> None:
        self._is_in_stages = isinstance(module, stages.HfStage)
        like = torch.empty(0, device=next(module.parameters()).device)
        with module.alone() if isinstance(module, stages.HfStage) else contextlib.nullcontext(module) as model:
            rows = caching.rows_at_once(self.new_cache, self.text_config, partial(self.logits, model), like)
        self.cached_rows = min(gather(rows))
        if not self.cached_rows:
            log.warning("This model cannot use a key-value cache, so it reads the whole text again for each token.")

    def new_cache(self) -> caching.LibraryCache:
        return caching.LibraryCache(self.text_config, self._is_in_stages)

    def last_position(self, spec: ModelSpec) -> int | None:
        if getattr(self.text_config, "rope_parameters", None):
            return None
        return self.fitted_length(sys.maxsize)

    # Splitting among ranks.

    def divisible(self, model: Any) -> Divisible:
        kind = f"this {self.source.config['model_type']} model"
        counts = [count_experts(module) for module in experts.modules(model)]
        by_expert = {"experts": math.gcd(*counts)} if counts else {}
        no_experts = f"{kind} has no experts, or none in the stacked form of transformers. Leave the key out"
        try:
            if self.style != "causal":
                raise packing.Unpackable("it is no causal language model")
            packing.require_packable(model)
        except packing.Unpackable as reason:
            why = f"gacc cannot give {kind} its own attention, since {reason}. Leave the key out"
            return Divisible(why, why, by_expert or no_experts)
        no_plan = f"transformers has no base_model_tp_plan for {kind}. Use parallel.context"
        return Divisible(parallel.heads(model), parallel.widths(model) or no_plan, by_expert or no_experts)

    def parallelise(self, model: Any, groups: Groups, splits_vocabulary: bool = True) -> list[str]:
        if groups.expert.size > 1:
            expert.split(model, groups)
        if groups.tokens.size == 1:
            return []
        if self.why_unpackable is not None:
            raise self._cannot_slice(model, self.why_unpackable)
        if model.config._attn_implementation != packing.NAME:
            self._own_attention = packing.enable(model)
        self._is_examined = False
        return parallel.install(model, groups, splits_vocabulary)

    # Pipelines.

    def stages(self, model: Any, count: int, workload: Workload) -> Sequence[Stage]:
        try:
            plan = dataflow.plan_of(model)
            flow = dataflow.trace(self.library().skeleton(self.style, self.library().config()), plan, self.call)
            head_flops = 6.0 * self.text_config.vocab_size * self.text_config.hidden_size * workload.predicted
            layer_flops = (self.flops_per_token(model, workload) - head_flops) / len(flow.outputs)
            costs = Costs(layer_flops, layer_flops, head_flops)
            return stages.split(model, plan, flow, count, costs, stages.Runs(self._run_layers, self.outputs))
        except dataflow.Unsplittable as reason:
            raise self.source.error(
                f"pipeline.stages={count} cannot split this {self.source.config['model_type']} model, since {reason}. "
                "Use sharding.stage=3 instead."
            ) from None

    def width(self, model: Any) -> int:
        return int(self.text_config.hidden_size)

    def verify_stage(self, spec: ModelSpec, stage: Stage, gather: Gather) -> None:
        """Tries each stage as a model of its own. What one of them finds holds for all."""
        assert isinstance(stage, stages.HfStage)
        failure = None
        with stage.alone() as model:
            try:
                self.verify(spec, model)
            except InputError as error:
                failure = str(error)
        failures, reasons, unshared, plain_heads, mixtures = zip(
            *gather((failure, self.why_unpackable, self.why_unshared, self._has_plain_head, self.mixture)), strict=True
        )
        if any(failures):
            raise InputError(next(filter(None, failures)))
        self.why_unshared = next(filter(None, unshared), None)
        self._has_plain_head = plain_heads[-1]
        if self._routers is not None and len(set(mixtures)) > 1:
            self._routers.drop_balancing()
        if any(reasons) and not all(reasons):
            if self.why_unpackable is None:
                self.why_unpackable = next(filter(None, reasons))
                packing.disable(stage.model, self._own_attention)
            self.verify_stage(spec, stage, gather)  # Now with padded rows.

    # Describing.

    def keys_seen(self, length: int) -> float:
        return (length + 1) / 2 if self.style == "causal" else length

    def title(self, spec: ModelSpec) -> str:
        return f"{self.source.config['model_type']} {self.style} LM, from transformers"

    def describe(self, spec: ModelSpec) -> dict[str, str]:
        lines = super().describe(spec)
        if self._has_plain_head is False:
            lines["loss"] = "on whole logits, since they are not just a linear layer's output"
        elif self._has_plain_head:
            lines["loss"] = "in chunks of logits" if fused.is_on() else "on whole logits, since ops.fused=false"
        return lines | routers.describe(self.mixture, self.text_config)
