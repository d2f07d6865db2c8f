"""What the backbones of `transformers` models share: building, the trial forward, and the export."""

import inspect
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.checkpoint.adapter import PeftAdapter
from gacc.launcher.checkpoint.lazy_state import LazyState
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.model import meta, placements
from gacc.launcher.model.experts import stacked_parameters
from gacc.launcher.model.first_weights import Initialise, Start
from gacc.recipes.backbones.backbone import Backbone, State
from gacc.recipes.backbones.hf import experts, names, saving, towers, trials
from gacc.recipes.backbones.hf.library import Library
from gacc.recipes.backbones.hf.traced import Untraceable
from gacc.recipes.backbones.spec import ModelSpec, Workload
from gacc.recipes.hub.original import Original
from gacc.recipes.hub.source import Pretrained

_STRIDE = 7919
"""A prime, by which the trial's rows step through the vocabulary."""
_TOP_K = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k")
"""The names under which configs have the number of experts that a token goes to."""


def _active_experts(config: Any) -> int | None:
    values = (getattr(config, name, None) for name in _TOP_K)
    return next((value for value in values if isinstance(value, int)), None)


def _attention_width(config: Any) -> float:
    """The mean of the widths of all the queries and of all the values, which need not be that of the hidden states."""
    settings = vars(config)
    heads = settings.get("num_attention_heads")
    query = settings.get("qk_head_dim") or settings.get("head_dim")
    if not (isinstance(heads, int) and isinstance(query, int)):
        return float(getattr(config, "hidden_size", 0))
    return float(heads * (query + (settings.get("v_head_dim") or query)) / 2)


class SeesLabels(InputError):
    """Raised for a model that `transformers` lists as causal, but whose tokens see later ones."""


class TransformersBackbone(Backbone):
    """The `transformers` model that `model.pretrained` names."""

    source: Pretrained

    def __init__(self, model: Mapping[str, Any], run_dir: Path | None = None, *, init_run: Path | None = None) -> None:
        super().__init__(model, run_dir, init_run=init_run)
        if not self.keys.pretrained:
            raise InputError(
                "model.pretrained is not set. Name a hub model or a folder, as in "
                "model.pretrained=distilbert/distilgpt2."
            )
        self._starts: dict[str, Start] = {}
        self._why_built_whole: str | None = None
        self._is_examined = False

    @abstractmethod
    def make(self, spec: ModelSpec) -> nn.Module:
        """The model, with its first weights in memory or else described in `_starts`."""

    @abstractmethod
    def examine(self, spec: ModelSpec, model: nn.Module, rows: Tensor) -> None:
        """Checks the model before training, with trial forwards on two rows of ids."""

    def model_config(self, spec: ModelSpec) -> Any:
        """A new copy of the config that the model is built from."""
        return experts.enable(self.library(spec.seq_len).config())

    def blank_config(self, spec: ModelSpec) -> Any:
        """`model_config` for a model that reads no weights. An adapter may have resized its vocabulary."""
        config = self.model_config(spec)
        if self.source.adapter is not None:
            config.get_text_config().vocab_size = spec.vocab_size
        return config

    def adapt_config(self, spec: ModelSpec, config: Any) -> None:
        """Makes the changes to a built model's config that the data calls for."""
        config.get_text_config().vocab_size = spec.vocab_size

    def library(self, seq_len: int = 1) -> Library:
        """The way into `transformers`. It refuses a model that has no room for `seq_len`."""
        return Library(self.source, self.keys, seq_len)

    @cached_property
    def text_config(self) -> Any:
        return self.library().config().get_text_config()

    def fitted_length(self, seq_len: int) -> int:
        return self.library().fitted_length(seq_len)

    def stored_vocab_size(self, seq_len: int) -> int:
        size = getattr(self.library(seq_len).config().get_text_config(), "vocab_size", None)
        if not isinstance(size, int):
            raise self.library().refused("has no vocab_size, so it does not take a tokenizer's ids")
        return size

    def build(self, spec: ModelSpec, initialise: Initialise) -> nn.Module:
        model = meta.build(lambda: self.without_towers(spec, self.make(spec)), initialise)
        config: Any = model.config
        self.adapt_config(spec, config)
        if hasattr(config, "rescale_every"):  # RWKV would scale its weights in place for each evaluation.
            config.rescale_every = 0
        self._is_examined = False
        if not any(parameter.is_meta for parameter in model.parameters()):
            self._try_on_the_cpu(spec, model)
        self.source.save_settings(spec.vocab_size)
        return model

    def defer(self, spec: ModelSpec) -> nn.Module:
        """The model with its first weights described in `_starts`, unless `transformers` needs them to build it."""
        try:
            model, self._starts = self.library(spec.seq_len).defer(spec.style, self.model_config(spec), spec.vocab_size)
        except Untraceable as reason:
            return self.load_whole(spec, str(reason))
        return model

    def load_whole(self, spec: ModelSpec, reason: str) -> nn.Module:
        self._why_built_whole = reason
        return self.library(spec.seq_len).load(spec.style, self.model_config(spec), spec.vocab_size)

    def without_towers(self, spec: ModelSpec, model: nn.Module) -> nn.Module:
        """Takes out the parts that read images or sound, which an export gets from the source."""
        if not spec.keeps_towers and Original(self.source).has_untrained_parts:
            towers.remove(model)
        return model

    def skeleton(self, spec: ModelSpec, vocab_size: int = 0) -> Any:
        """The model with no values at all."""
        return self.library(spec.seq_len).skeleton(spec.style, self.model_config(spec), vocab_size)

    def initialise(self, name: str, shape: tuple[int, ...]) -> Start:
        return self._starts[name]

    def verify(self, spec: ModelSpec, model: nn.Module) -> None:
        """Runs the trial forward, if the build had no weights to run it with."""
        if not self._is_examined:
            self._try(spec, model)

    def _try_on_the_cpu(self, spec: ModelSpec, model: nn.Module) -> None:
        try:
            self._try(spec, model)
        except SeesLabels:
            raise
        except InputError:
            # A model may need a GPU, where `verify` tries it again. Only a meta build gets that call.
            if not (torch.cuda.is_available() and meta.is_deferring()):
                raise
        else:
            self._is_examined = True

    def _try(self, spec: ModelSpec, model: nn.Module) -> None:
        assert spec.tokenizer is not None
        ids = torch.from_numpy(spec.tokenizer.ordinary_ids)
        ids = ids[ids < spec.vocab_size]
        length = min(trials.TOKENS, spec.seq_len)
        rows = ids[torch.arange(2 * length) * _STRIDE % len(ids)].view(2, length)
        try:
            with trials.undisturbed(model):
                self.examine(spec, model, rows.to(next(model.parameters()).device))
        except (GaccError, torch.OutOfMemoryError, torch.distributed.DistError):
            raise
        except Exception as error:  # Each model fails in its own way.
            raise self.library().failed(error) from None

    def call(self, model: nn.Module, **inputs: Any) -> Any:
        """Runs the model's forward. A cache of keys and values would waste memory, and grow when a block is rerun."""
        takes = inspect.signature(type(model).forward).parameters
        if "use_cache" in takes or ("kwargs" in takes and hasattr(model.config, "use_cache")):
            inputs["use_cache"] = False
        try:
            return model(**inputs, return_dict=True)
        except (ValueError, AssertionError, IndexError, TypeError, AttributeError, NotImplementedError) as error:
            raise self.library().failed(error) from None

    def flops_per_token(self, model: Any, workload: Workload) -> float:
        """Every matrix outside the embeddings once, a token's share of stacked experts, and full attention."""
        config = self.text_config
        active_experts = _active_experts(config)
        stacked = {p for module in experts.modules(model) for p in stacked_parameters(module)}
        head = model.get_output_embeddings()
        weights = 0.0
        for name, module in model.named_modules():
            if isinstance(module, nn.Embedding):
                continue
            for own_name, parameter in module.named_parameters(recurse=False):
                placement = placements.own(module).get(own_name)
                shape = parameter.shape if placement is None else torch.Size(placement.shape)
                if len(shape) == 3 and (parameter in stacked or "expert" in name):
                    weights += shape[1:].numel() * (active_experts or shape[0])
                elif len(shape) > 1 and parameter not in stacked:
                    weights += shape.numel() * (workload.predicted if module is head else 1)
        if not hasattr(config, "num_attention_heads"):
            return 6 * weights
        width = getattr(config, "num_hidden_layers", 0) * _attention_width(config)
        return 6 * weights + 12 * width * self.keys_seen(workload.length)

    def keys_seen(self, length: int) -> float:
        """The keys that the mean query sees in a sequence of that length."""
        return length

    def describe(self, spec: ModelSpec) -> dict[str, str]:
        if self._why_built_whole is None:
            return {}
        return {"first weights": f"each rank builds the whole model, since {self._why_built_whole}"}

    def export(self, spec: ModelSpec, state: State, folder: Path) -> None:
        skeleton = self.skeleton(spec, spec.vocab_size)
        towers.remove(skeleton, unless_in=state)
        self.adapt_config(spec, skeleton.config)
        saving.save(skeleton, self.library().stored_config(), LazyState.of(state), Original(self.source), folder)

    def peft_adapter(self, spec: ModelSpec, adapter: PeftAdapter) -> PeftAdapter:
        """Names the layers as the class in `config.json` does, where only its text model was trained."""
        library = self.library()
        skeleton = self.skeleton(spec)
        if adapter.settings.token_rows:
            module_names = {module: name for name, module in skeleton.named_modules()}
            adapter = adapter.without_tied_rows(module_names[skeleton.get_input_embeddings()])
        whole_class = library.whole_class()
        if whole_class is None or not saving.is_text_part(skeleton, library.stored_config()):
            return adapter
        rename = names.in_whole_model(skeleton, whole_class, library.config())
        tensors = {rename(name): tensor for name, tensor in adapter.tensors.items()}
        whole = [rename(name) for name in adapter.whole]
        return replace(adapter, tensors=tensors, whole=whole, base_class=whole_class.__name__)

    def unused_tensors(self, spec: ModelSpec, original: Original) -> Collection[str]:
        skeleton = self.without_towers(spec, self.skeleton(spec))
        return saving.unused(skeleton, self.library().stored_config(), original)
