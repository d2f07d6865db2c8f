"""A model's `config.json` as it is stored, and as `model.config` changes it."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from gacc.launcher.errors import InputError
from gacc.recipes.hub.overrides import KEY, Overrides, listed, named_in
from gacc.recipes.settings import MAX_LAYERS, MAX_WIDTH

Apply = Callable[["ModelConfig"], dict[str, Any]]
"""Checks the overrides against the model's type, and returns the stored keys with them."""

_SIZE_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), MAX_LAYERS),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "dim"), MAX_WIDTH),
}


class ModelConfig(ABC):
    def __init__(self, overrides: Overrides, apply: Apply) -> None:
        self.overrides = overrides
        self._apply = apply
        self._config: dict[str, Any] | None = None

    @property
    @abstractmethod
    def stored_config(self) -> dict[str, Any]:
        """The keys before any override."""

    @abstractmethod
    def error(self, problem: str) -> InputError: ...

    @property
    def config(self) -> dict[str, Any]:
        """The keys that the model is built from, and that an export starts from."""
        if self._config is None:
            self._require_sizes_within_limits(self.stored_config)
            for override in self.overrides:
                self._require_sizes_within_limits({override.path[-1]: override.value})
            self._config = self._apply(self) if self.overrides else self.stored_config
        return self._config

    def _require_sizes_within_limits(self, config: dict[str, Any]) -> None:
        for key, limit in _SIZE_LIMITS.items():
            size = config.get(key)
            if isinstance(size, int | float) and size > limit:
                raise self.config_error(f"{key}={size}, and the limit is {limit:,}")
        if isinstance(config.get("text_config"), dict):
            self._require_sizes_within_limits(config["text_config"])

    def config_has(self, found: str) -> str:
        """The start of a message about something in the config."""
        if not self.overrides:
            return f"its config.json has {found}"
        return f"with {named_in(found, self.overrides)}, its config.json has {found}"

    def config_error(self, found: str) -> InputError:
        fix = f"Change {KEY}." if self.overrides else "Mend that file."
        return self.error(f"{self.config_has(found)}. {fix}")

    def with_overrides(self, overrides: Overrides) -> Self:
        other = copy.copy(self)
        other.overrides = overrides
        other._config = None
        return other

    def reshaping_overrides(self, shapes_of: Callable[[Self], object]) -> str:
        """Lists the overrides that change the tensors which `shapes_of` gives for a config. Empty if none does."""
        shapes = shapes_of(self)
        with contextlib.suppress(InputError):
            if shapes == shapes_of(self.with_overrides(())):
                return ""
        found = []
        for override in self.overrides:
            others = tuple(other for other in self.overrides if other is not override)
            with contextlib.suppress(InputError):  # The others may need this one.
                if shapes != shapes_of(self.with_overrides(others)):
                    found.append(override)
        return listed(found or self.overrides)


class NewConfig(ModelConfig):
    """The config of a model with no `model.pretrained`, which the `model` keys and the data give."""

    def __init__(self, stored_config: dict[str, Any], overrides: Overrides, apply: Apply) -> None:
        super().__init__(overrides, apply)
        self._stored_config = stored_config

    @property
    def stored_config(self) -> dict[str, Any]:
        return self._stored_config

    def error(self, problem: str) -> InputError:
        return InputError(f"The new model: {problem}")
