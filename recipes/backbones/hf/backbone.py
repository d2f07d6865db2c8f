"""The backbone of a masked or causal language model from `transformers`."""

import contextlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.model.first_weights import Initialise
from gacc.launcher.task import Batch
from gacc.ops import direct, fused
from gacc.ops.torch_private import FakeTensor
from gacc.recipes.backbones.hf import delta_net, head, layers, packing, trials
from gacc.recipes.backbones.hf.base import SeesLabels, TransformersBackbone
from gacc.recipes.backbones.outputs import AuxiliaryLoss, HiddenStates, Outputs, WholeLogits
from gacc.recipes.backbones.rows import pick
from gacc.recipes.backbones.spec import ModelSpec
from gacc.recipes.data.corpus import Style


class HfBackbone(TransformersBackbone):
    styles = ("causal", "masked")

    _own_attention = ""
    """The name of the model's attention function, while it has gacc's for packed sequences."""
    _has_plain_head: bool | None = None
    """What the trial forward found. Until then each forward finds out for itself."""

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
        delta_net.install(model)
        layers.install(model)
        self._enable_packing(spec, model)
        return model

    def blank(self, spec: ModelSpec) -> nn.Module:
        model = self.library(spec.seq_len).blank(spec.style, self.model_config(spec))
        delta_net.install(model)
        layers.install(model)
        self._enable_packing(spec, model)
        return self.without_towers(spec, model)

    def try_packing(self, spec: ModelSpec) -> None:
        self._enable_packing(spec, self.skeleton(spec))

    def _enable_packing(self, spec: ModelSpec, model: nn.Module) -> None:
        """Gives the model the attention that keeps packed sequences apart, if the batches have those."""
        self.why_unpackable = None
        if not spec.packed:
            return
        try:
            self._own_attention = packing.enable(model)
        except packing.Unpackable as reason:
            self._give_up_packing(spec, str(reason))

    def _give_up_packing(self, spec: ModelSpec, reason: str) -> None:
        if not spec.ragged:
            raise self.source.error(f"data.mask_documents cannot keep documents apart in it, since {reason}.")
        self.why_unpackable = reason

    def examine(self, spec: ModelSpec, model: nn.Module, rows: Tensor) -> None:
        dtype = direct.compute_dtype(rows.float())
        logits = partial(self.logits, model)
        delta_net.verify(model, logits, rows, dtype)
        if spec.packed and self.why_unpackable is None:
            try:
                packing.verify(model, logits, rows, self._own_attention, dtype)
            except (packing.Unpackable, InputError, RuntimeError) as error:
                reason = str(error) if isinstance(error, packing.Unpackable) else "it fails on a packed row"
                self._give_up_packing(spec, reason)
                packing.disable(model, self._own_attention)
        self._has_plain_head = isinstance(self.outputs(model, {"tokens": rows}), HiddenStates)
        if self.style == "causal" and trials.sees_later_tokens(logits, rows, trials.rounding(model, dtype)):
            refusal = self.library().refused("lets a token see later ones, so it would read its own labels")
            raise SeesLabels(str(refusal))
        pads = spec.ragged and (not spec.packed or self.why_unpackable is not None)
        if pads and trials.sees_length(logits, rows, dtype):
            raise self.library().refused("gives other logits when a row is padded, so the layout would change the run")

    def token_layers(self, model: Any) -> Sequence[nn.Module | None]:
        return model.get_input_embeddings(), model.get_output_embeddings()

    # Running.

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """The logits as the model's own forward gives them, at the predicted tokens."""
        return self._picked(self.call(model, **packing.inputs(batch)).logits, batch)

    def outputs(self, model: nn.Module, batch: Batch) -> Outputs:
        plain_head = None if self._has_plain_head is False else head.plain_head(model)
        is_planned = self.style == "causal" and isinstance(batch["tokens"], FakeTensor)
        with packing.without_causal_mask(model) if is_planned else contextlib.nullcontext():
            if plain_head is None:
                result, outputs = self._run_whole(model, batch)
            else:
                result, outputs = self._run_up_to(plain_head, model, batch)
        balancing_loss = getattr(result, "aux_loss", None)
        if model.training and self._balancing_weight and isinstance(balancing_loss, Tensor):
            outputs.auxiliary_loss = AuxiliaryLoss(self._balancing_weight, balancing_loss)
        return outputs

    def _run_up_to(self, plain_head: nn.Linear, model: nn.Module, batch: Batch) -> tuple[Any, Outputs]:
        """Runs the model short of its head, unless it does more with its logits than return them."""
        with head.postponed(plain_head), head.recording_hidden(model) as recorded:
            result = self.call(model, **packing.inputs(batch))
        logits = result.logits
        if isinstance(logits, head.PendingLogits):
            if logits.computed is None and logits.hidden.shape[:-1] == batch["tokens"].shape:
                hidden = pick(logits.hidden, batch.get("predict_indices"))
                return result, HiddenStates(hidden, logits.head, logits.scaling)
            logits = logits.compute()
        return result, self._whole_logits(self._picked(logits, batch), recorded, batch)

    def _run_whole(self, model: nn.Module, batch: Batch) -> tuple[Any, Outputs]:
        """Runs the whole model. Where it can, it gives the head only the tokens that are predicted."""
        indices = batch.get("predict_indices")
        with contextlib.ExitStack() as stack:
            recorded = stack.enter_context(head.recording_hidden(model))
            narrowing = None
            if indices is not None and indices.dim() == 1:
                narrowing = stack.enter_context(head.narrowed(model, batch["tokens"].shape, indices))
            result = self.call(model, **packing.inputs(batch))
        if narrowing is not None and narrowing.happened:
            logits = result.logits.flatten(0, -2)
        else:
            logits = self._picked(result.logits, batch)
        return result, self._whole_logits(logits, recorded, batch)

    def _whole_logits(self, logits: Tensor, recorded: list[Tensor], batch: Batch) -> WholeLogits:
        if len(recorded) != 1 or recorded[0].shape[:-1] != batch["tokens"].shape:
            return WholeLogits(logits)
        return WholeLogits(logits, hidden=partial(pick, recorded[0], batch.get("predict_indices")))

    def _picked(self, logits: Tensor, batch: Batch) -> Tensor:
        length = batch["tokens"].size(1)
        if self.style == "masked" and logits.size(1) > length:  # Perceiver fills all its positions.
            logits = logits[:, :length]
        if logits.shape[:-1] != batch["tokens"].shape:
            raise self.library().refused("does not give one row of logits for each token")
        return pick(logits, batch.get("predict_indices"))

    @cached_property
    def _balancing_weight(self) -> float | None:
        """The weight of the experts' balancing loss: 0 if the config does not ask for it, and None with no experts."""
        config = self.text_config
        spellings = (
            getattr(config, "router_aux_loss_coef", None),
            getattr(config, "aux_loss_coef", None),
            getattr(getattr(config, "ffn_config", None), "moe_loss_weight", None),
        )
        weight: float | None = next(filter(None, spellings), None)
        if weight is None or getattr(config, "output_router_logits", False):
            return weight
        return 0.0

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
        weight = self._balancing_weight
        if weight:
            lines["balancing loss"] = (
                f"{weight:g} x that of each micro-batch, so the micro-batch size changes the answer"
            )
        elif weight is not None:
            lines["balancing loss"] = "off, since config.json does not set output_router_logits"
        return lines
