"""The backbones whose tensors have other names and layouts than in `transformers`: BERT and GPT."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from gacc.launcher.checkpoint.adapter import PeftAdapter
from gacc.launcher.checkpoint.lazy_state import LazyState
from gacc.launcher.model.first_weights import Start
from gacc.recipes.backbones.backbone import State
from gacc.recipes.backbones.conversion import Format
from gacc.recipes.backbones.native import NativeBackbone
from gacc.recipes.backbones.shape import LayerNormShape
from gacc.recipes.backbones.spec import ModelSpec
from gacc.recipes.backbones.stack import Stack
from gacc.recipes.hub import config_file
from gacc.recipes.hub.model_config import ModelConfig, NewConfig
from gacc.recipes.hub.original import Original, Spelling
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.settings import SIZES


class ConvertedBackbone(NativeBackbone[LayerNormShape]):
    """Loads and exports through a `Format`."""

    format: ClassVar[Format]

    @abstractmethod
    def export_settings(self, spec: ModelSpec) -> dict[str, Any]:
        """The keys of `config.json` beyond the shape, with `architectures` among them."""

    @classmethod
    def overridden(cls, source: ModelConfig) -> dict[str, Any]:
        return cls.format.overridden(source)

    def overridden_shape(self, shape: LayerNormShape) -> LayerNormShape:
        return replace(self.format.shape(self._new_config(shape), self.keys), bias=shape.bias)

    def _new_config(self, shape: LayerNormShape) -> NewConfig:
        sizes = {key: field for field, (key, _) in self.format.settings.items() if field in SIZES}
        return self.new_config(self.format.config(shape), sizes)

    def signature(self, spec: ModelSpec) -> dict[str, str]:
        """A learnt table has no rows for more positions, so another run cannot lengthen it."""
        key, _ = self.format.settings["positions"]
        return super().signature(spec) | {f"model.config.{key}": str(self.shape(spec).positions)}

    def read_shape(self, source: Pretrained) -> LayerNormShape:
        return self.format.shape(source, self.keys)

    def find_stored(self, source: Pretrained, model: Stack, spec: ModelSpec) -> Mapping[str, Start]:
        needs_new_head = spec.classes is not None and not spec.classes.are_stored_in(source)
        new = ("head.classifier",) if needs_new_head else ()
        return self.format.match(model, source, self.read_shape(source).vocab_size, new)

    def export(self, spec: ModelSpec, state: State, folder: Path) -> None:
        lazy = LazyState.of(state)
        shape = self.shape(spec)
        weights, tied = self.format.converted(lazy)
        settings = self.format.config(shape) | self.export_settings(spec)
        if f"{self.format.decoder}.weight" in weights and not tied:
            settings["tie_word_embeddings"] = False
        if self.source is None:
            weights.without(tied).save(folder)
            settings = self._new_config(self.new_shape(spec)).config | settings
        else:
            original = Original(self.source)
            stored = self.format.shape(self.source, self.keys.model_copy(update={"dropout": None}))
            vocab_sizes = stored.vocab_size, shape.vocab_size
            original.completed(weights, tied, self._spelling(spec, original), vocab_sizes).save(folder)
            inherited = config_file.with_architecture(self.source.config, settings["architectures"][0])
            before = self.format.config(stored) | {"model_type": inherited.get("model_type")}
            settings = inherited | config_file.changes(before, settings)
        config_file.write(folder, settings, lazy.tensors["embeddings.tokens.weight"].like.dtype)

    def peft_adapter(self, spec: ModelSpec, adapter: PeftAdapter) -> PeftAdapter:
        whole = []
        for name in adapter.whole:
            whole += [self.format.decoder] if name == "head.decoder" else self.format.their_modules(name)
        return PeftAdapter(adapter.settings, self.format.renamed(adapter.tensors), whole, self.format.transposed)

    def unused_tensors(self, spec: ModelSpec, original: Original) -> Collection[str]:
        return self._spelling(spec, original).unused

    def _spelling(self, spec: ModelSpec, original: Original) -> Spelling:
        architecture = self.export_settings(spec)["architectures"][0]
        keeps_head = config_file.has_architecture(original.source.config, architecture)
        with torch.device("meta"):
            return self.format.spelling(original.names, self.blank(spec), keeps_head)
