"""What a `transformers` model's tensors are called in its files, and in the class that those files name."""

import importlib
from collections.abc import Callable, Collection
from typing import Any

import torch

from gacc.recipes.backbones.hf import loading


class StoredNames:
    """Follows stored names into a model, by the rules that `from_pretrained` follows."""

    def __init__(self, model: Any, names: Collection[str]) -> None:
        self._library = importlib.import_module("transformers.core_model_loading")
        self._conversions_of = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping
        self._model = model
        self._state = model.state_dict()
        self._conversions = self._conversions_of(model)
        self._names = sorted(names, key=self._library.dot_natural_key)
        self._targets = {name: self._target(name, self._conversions)[0] for name in self._names}

    def unused(self, keeps_head: bool) -> list[str]:
        """The stored tensors that the model has no place for. Those of the stored head count only if `keeps_head`."""
        targets = {name: target for name, target in self._targets.items() if target not in self._state}
        if keeps_head:
            return list(targets)
        return [name for name, target in targets.items() if loading.is_of_the_body(target, self._model)]

    def canonical(self, name: str) -> str:
        """The model's name for a stored tensor. A part of a fused tensor, such as one expert, keeps its own ending."""
        target, is_converted = self._target(name, self._conversions)
        if not is_converted:
            return target
        renamed = self._renamed(name, self._renamings(self._conversions))
        return renamed.removeprefix(f"{self._model.base_model_prefix}.")

    def conversions(self) -> list[Any]:
        """The conversions that the model's own tensors go through. So experts that were stored fused stay fused."""
        conversions = self._conversions_of(self._model, add_legacy=False)
        used = [name for name, target in self._targets.items() if target in self._state]
        for name in (*used, *self._heads()):
            self._target(name, conversions)  # This marks the conversions that match the name as used.
        return [conversion for conversion in conversions if conversion.was_used()]

    def _heads(self) -> list[str]:
        """The names that the head's tensors would be stored under, such as Gemma 3's `language_model.lm_head.weight`.

        The files lack a tied head, but the export needs a name for it if training has untied it.
        """
        renamings = self._renamings(self._conversions_of(self._model, add_legacy=False))
        backwards = [renaming.reverse_transform() for renaming in reversed(renamings)]
        heads = [name for name in self._state if not loading.is_of_the_body(name, self._model)]
        names = [self._renamed(name, backwards) for name in heads]
        top_level = {name.partition(".")[0] for name in self._names}
        return [name for name in names if name.partition(".")[0] in top_level]

    def _renamed(self, name: str, renamings: list[Any]) -> str:
        renamed, _ = self._library.rename_source_key(name, renamings, [])
        return str(renamed)

    def _target(self, name: str, conversions: list[Any]) -> tuple[str, bool]:
        """The tensor of the model that a stored one goes into, and whether more than its name changes."""
        converters = [each for each in conversions if isinstance(each, self._library.WeightConverter)]
        prefix = self._model.base_model_prefix
        rename = self._library.rename_source_key
        target, pattern = rename(name, self._renamings(conversions), converters, prefix, self._state)
        if target not in self._state and name in self._state:
            return name, False
        return target, pattern is not None

    def _renamings(self, conversions: list[Any]) -> list[Any]:
        return [each for each in conversions if isinstance(each, self._library.WeightRenaming)]


def in_whole_model(text_model: Any, whole_class: Any, config: Any) -> Callable[[str], str]:
    """Maps the name of a module or tensor of a text model to its name in the class that also has the towers."""
    with torch.device("meta"):
        whole = whole_class(config)
    body = type(text_model.model)
    places: dict[str, str] = {
        "model": next(name for name, module in whole.named_modules() if type(module) is body),
        "lm_head": next(name for name, _ in whole.named_modules() if name.rpartition(".")[2] == "lm_head"),
    }

    def renamed(name: str) -> str:
        top, dot, rest = name.partition(".")
        return places.get(top, top) + dot + rest

    return renamed
