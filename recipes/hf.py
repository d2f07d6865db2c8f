"""Trains the `transformers` model that `model.pretrained` names, on the objective that it was made for."""

import contextlib
import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from gacc.launcher.checkpoint.adapter import PeftAdapter
from gacc.launcher.checkpoint.lazy_state import LazyState
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.model import meta
from gacc.launcher.model.first_weights import Start
from gacc.launcher.task import Batch, is_shipped
from gacc.ops import direct, fused
from gacc.recipes.backbones.conversion import State
from gacc.recipes.backbones.hf import head, names, packing, saving, towers, trials
from gacc.recipes.backbones.hf.library import Library
from gacc.recipes.backbones.hf.traced import Untraceable
from gacc.recipes.backbones.layers import pick, summed_loss, vocabulary_loss
from gacc.recipes.data.corpus import Style
from gacc.recipes.hub.original import Original
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.task import TextTask


class SeesLabels(InputError):
    """Raised for a model that `transformers` lists as causal, but whose tokens see later ones."""


class Projection(NamedTuple):
    """Logits that are yet to be computed, as `decoder(hidden)`."""

    hidden: Tensor
    decoder: nn.Linear


class HfTask(TextTask):
    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        *,
        init_run: Path | None = None,
    ) -> None:
        super().__init__(model, data, run_dir, init_run=init_run)
        if self.source is None:
            raise InputError(
                "model.pretrained is not set. Name a hub model or a folder, as in "
                "model.pretrained=distilbert/distilgpt2."
            )
        self.library = Library(self.source, self.keys, self.data.seq_len)
        self._starts: dict[str, Start] = {}
        self._built_whole: str | None = None
        """Why each rank builds the whole model, if it does."""
        self._own_attention = ""
        self._is_examined = False
        self._has_plain_head: bool | None = None
        """What the trial forward found. Until then each forward finds out for itself."""

    @cached_property
    def style(self) -> Style:
        return self.library.style()

    def fitted_length(self, source: Pretrained, seq_len: int) -> int:
        return Library(source, self.keys, seq_len=1).fitted_length(seq_len)

    def vocab_size(self) -> int:
        if not isinstance(size := getattr(self.library.config().get_text_config(), "vocab_size", None), int):
            raise self.library.refused("has no vocab_size, so it does not take a tokenizer's ids")
        return self.grown(size)

    def title(self) -> str:
        kind = "classifier" if self.style == "labelled" else f"{self.style} LM"
        return f"{self.library.source.config['model_type']} {kind}, from transformers"

    def model_config(self) -> Any:
        return self.library.config()

    def adapt(self, config: Any) -> None:
        """Makes the changes to a config that the data calls for."""
        config.get_text_config().vocab_size = self.vocab_size()

    def blank_model(self) -> nn.Module:
        return self._text_only(self._packed(self.library.blank(self.style, self.model_config())))

    def _text_only(self, model: nn.Module) -> nn.Module:
        """Takes out the towers, which an export gets from the source. A subclass keeps them: it may give images."""
        if is_shipped(self) and Original(self.library.source).has_untrained_parts:
            towers.remove(model)
        return model

    def model(self) -> nn.Module:
        size = self.vocab_size()
        model = meta.build(lambda: self._text_only(self._make(size)), self.initialise)
        self.adapt(config := cast(Any, model.config))
        if hasattr(config, "rescale_every"):  # RWKV would scale its weights in place for each evaluation.
            config.rescale_every = 0
        self._is_examined, self._has_plain_head = False, None
        if not any(parameter.is_meta for parameter in model.parameters()):
            try:
                self._try(model)
                self._is_examined = True
            except InputError as error:
                # A model may need a GPU, where `verify` tries it again. Only a task with `initialise` gets that call.
                if isinstance(error, SeesLabels) or not (torch.cuda.is_available() and meta.defers(self)):
                    raise
        self.library.source.save_settings(size)
        return model

    def _make(self, vocab_size: int) -> nn.Module:
        try:
            model, self._starts = self.library.defer(self.style, self.model_config(), vocab_size)
        except Untraceable as reason:
            model = self._make_whole(vocab_size, str(reason))
        return self._packed(model)

    def _packed(self, model: nn.Module) -> nn.Module:
        """Gives the model the attention that keeps packed sequences apart, if the task has those."""
        try:
            self._own_attention, self.why_unpackable = packing.enable(model) if self.wants_packing else "", None
        except packing.Unpackable as reason:
            self._cannot_pack(str(reason))
        return model

    def _cannot_pack(self, reason: str) -> None:
        if self.data.mask_documents:
            raise self.library.source.error(f"data.mask_documents cannot keep documents apart in it, since {reason}.")
        self.why_unpackable = reason

    def _make_whole(self, vocab_size: int, reason: str) -> nn.Module:
        self._built_whole = reason
        return self.library.load(self.style, self.model_config(), vocab_size)

    def initialise(self, name: str, shape: tuple[int, ...]) -> Start:
        """The first values of a parameter of the last `model()`."""
        return self._starts[name]

    def verify(self, model: nn.Module) -> None:
        """Runs the trial forward, if `model()` had no weights to run it with."""
        if not self._is_examined:
            self._try(model)

    def _try(self, model: nn.Module) -> None:
        ids = torch.from_numpy(self.corpus.tokenizer.ordinary_ids)
        ids, length = ids[ids < self.vocab_size()], min(trials.TOKENS, self.data.seq_len)
        rows = ids[torch.arange(2 * length) * 7919 % len(ids)].view(2, length)
        try:
            with trials.undisturbed(model):
                self.examine(model, rows.to(next(model.parameters()).device))
        except (GaccError, torch.OutOfMemoryError, torch.distributed.DistError):
            raise
        except Exception as error:  # Each model fails in its own way.
            raise self.library.failed(error) from None

    def examine(self, model: nn.Module, rows: Tensor) -> None:
        """Checks the model before training, with a trial forward on two rows of ids."""
        dtype = direct.compute_dtype(rows.float())
        if self.wants_packing and self.why_unpackable is None:
            try:
                packing.verify(model, partial(self.logits, model), rows, self._own_attention, dtype)
            except (packing.Unpackable, InputError, RuntimeError) as reason:
                self._cannot_pack(str(reason) if isinstance(reason, packing.Unpackable) else "it fails on a packed row")
                packing.disable(model, self._own_attention)
        self._has_plain_head = isinstance(self._predict(model, {"tokens": rows})[1], Projection)
        rounding = trials.rounding(model, dtype)
        if self.style == "causal" and trials.sees_later_tokens(partial(self.logits, model), rows, rounding):
            raise SeesLabels(str(self.library.refused("lets a token see later ones, so it would read its own labels")))

    def run(self, model: nn.Module, **inputs: Tensor) -> Any:
        # A cache of keys and values would waste memory, and grow again when a block is recomputed.
        takes = inspect.signature(type(model).forward).parameters
        caches = "use_cache" in takes or ("kwargs" in takes and hasattr(model.config, "use_cache"))
        uncached = {"use_cache": False} if caches else {}
        try:
            return model(**inputs, **uncached, return_dict=True)
        except (ValueError, AssertionError, IndexError, TypeError, AttributeError, NotImplementedError) as error:
            raise self.library.failed(error) from None

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """The arguments of a language model's forward."""
        return packing.inputs(batch)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._logits(self.run(model, **self.inputs(batch)).logits, batch)

    def _logits(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.style == "masked" and logits.size(1) > batch["tokens"].size(1):  # Perceiver fills all its positions.
            logits = logits[:, : batch["tokens"].size(1)]
        if logits.shape[:-1] != batch["tokens"].shape:
            raise self.library.refused("does not give one row of logits for each token")
        return pick(logits, batch.get("positions"))

    def _predict(self, model: nn.Module, batch: Batch) -> tuple[Any, Tensor | Projection]:
        """The model's output, and its logits at the predicted positions: still to be computed, if its head is plain."""
        decoder = None if self._has_plain_head is False else head.plain_head(model)
        if decoder is None and (positions := batch.get("positions")) is not None and positions.dim() == 1:
            with head.narrowed(model, batch["tokens"].shape, positions) as is_narrowed:
                output = self.run(model, **self.inputs(batch))
            return output, output.logits.flatten(0, -2) if is_narrowed() else self._logits(output.logits, batch)
        with head.postponed(decoder) if decoder else contextlib.nullcontext():
            output = self.run(model, **self.inputs(batch))
        if isinstance(logits := output.logits, head.PendingLogits):
            if logits.computed is None and logits.hidden.shape[:-1] == batch["tokens"].shape:
                return output, Projection(pick(logits.hidden, batch.get("positions")), logits.head)
            logits = logits.compute()
        return output, self._logits(logits, batch)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        output, logits = self._predict(model, batch)
        labels = batch["labels"]
        loss = vocabulary_loss(*logits, labels) if isinstance(logits, Projection) else summed_loss(logits, labels)
        if model.training and self._balancing and isinstance(term := getattr(output, "aux_loss", None), Tensor):
            loss = loss + self._balancing * self.count(batch) * term.float()
        return loss

    @cached_property
    def _balancing(self) -> float | None:
        """The weight of the experts' balancing loss: 0 if the config does not ask for it, and None with no experts."""
        config = self.library.config().get_text_config()
        weight = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None)
        weight = weight or getattr(getattr(config, "ffn_config", None), "moe_loss_weight", None)
        return weight and weight * bool(getattr(config, "output_router_logits", False))

    def describe(self) -> dict[str, str]:
        lines = super().describe()
        if self._built_whole:
            lines["first weights"] = f"each rank builds the whole model, since {self._built_whole}"
        if self._has_plain_head is False:
            lines["loss"] = "on whole logits, since they are not just a linear layer's output"
        elif self._has_plain_head:
            lines["loss"] = "in chunks of logits" if fused.is_on() else "on whole logits, since ops.fused=false"
        if self.style != "labelled" and self._balancing is not None:
            lines["balancing loss"] = (
                f"{self._balancing:g} x that of each micro-batch, so the micro-batch size changes the answer"
                if self._balancing
                else "off, since config.json does not set output_router_logits"
            )
        return lines

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        name = "masked_accuracy" if self.style == "masked" else "accuracy"
        return {name: (self.next_tokens(model, batch) == batch["labels"]).sum()}

    def next_tokens(self, model: nn.Module, batch: Batch) -> Tensor:
        """The likeliest token, or class, at each predicted position."""
        has_own_logits = type(self).logits is not HfTask.logits
        logits = self.logits(model, batch) if has_own_logits else self._predict(model, batch)[1]
        return fused.linear_argmax(*logits) if isinstance(logits, Projection) else logits.argmax(-1)

    def flops_per_token(self, model: nn.Module) -> float:
        """Every matrix outside the embeddings once, a token's share of stacked experts, and full attention."""
        config = self.library.config().get_text_config()
        (length, predicted), weights = self.workload(), 0.0
        output = cast(Any, model).get_output_embeddings() if predicted < 1 else None
        for module in model.modules():
            for parameter in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
                if parameter.dim() == 3 and (active := getattr(config, "num_experts_per_tok", None)):
                    weights += parameter.numel() * active / parameter.size(0)
                elif parameter.dim() > 1:
                    weights += parameter.numel() * (predicted if module is output else 1)
        keys = (length + 1) / 2 if self.style == "causal" else length
        attending = getattr(config, "num_hidden_layers", 0) if hasattr(config, "num_attention_heads") else 0
        return 6 * weights + 12 * attending * getattr(config, "hidden_size", 0) * keys

    def export(self, state: State, folder: Path) -> None:
        skeleton = self.library.skeleton(self.style, self.model_config(), self.vocab_size())
        towers.remove(skeleton, unless_in=state)
        self.adapt(skeleton.config)
        saving.save(skeleton, self.library.stored_config(), LazyState.of(state), Original(self.library.source), folder)
        self.complete_export(folder)

    def export_adapter(self, adapter: PeftAdapter, folder: Path) -> None:
        """Names the layers as the class in `config.json` does, where only its text model was trained."""
        skeleton = self.library.skeleton(self.style, self.model_config())
        if saving.is_text_part(skeleton, self.library.stored_config()) and (whole := self.library.whole_class()):
            rename = names.in_whole_model(skeleton, whole, self.library.config())
            tensors = {rename(name): tensor for name, tensor in adapter.tensors.items()}
            adapter = replace(
                adapter, tensors=tensors, whole=list(map(rename, adapter.whole)), base_class=whole.__name__
            )
        super().export_adapter(adapter, folder)

    def keep_source(self, with_weights: bool) -> None:
        def unused(original: Original) -> list[str]:
            skeleton = self._text_only(self.library.skeleton(self.style, self.model_config()))
            return saving.unused(skeleton, self.library.stored_config(), original)

        self._export().keep(unused, with_weights)
