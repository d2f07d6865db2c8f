"""The keys of `model.config`, each of which replaces one value of a model's `config.json`."""

import copy
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError

from gacc.launcher.errors import InputError

KEY = "model.config"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
FOR_GENERATION = {"use_cache": bool, "bos_token_id": int | None, "eos_token_id": int | list[int] | None}
"""The types of the keys that gacc's own models only pass on to an export."""

_DECIDED_ELSEWHERE = {
    **dict.fromkeys(("model_type", "architectures", "auto_map"), "model.pretrained and the recipe choose the class"),
    **dict.fromkeys(("dtype", "torch_dtype"), "`precision` and `gacc export --dtype` choose the dtype"),
    **dict.fromkeys(("quantization_config", "transformers_version"), "it describes the stored files"),
    **dict.fromkeys(("id2label", "label2id", "num_labels", "problem_type"), "the data and task.objective give labels"),
    **dict.fromkeys(("attn_implementation", "_attn_implementation", "experts_implementation"), "gacc chooses kernels"),
    **dict.fromkeys(("return_dict", "output_attentions", "output_hidden_states"), "gacc chooses the model's outputs"),
    "gradient_checkpointing": "activation_checkpointing does that",
}
_DROPOUT = re.compile(r"dropout|pdrop|layerdrop|drop_path")
_LAYER_PATTERNS = ("max_window_layers", "sliding_window_pattern", "full_attention_interval")
"""Keys from which a type works out its `layer_types`, unless the file lists those."""
_STRICT = ConfigDict(strict=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Override:
    key: str
    """The dotted key below `model.config`, as the user wrote it."""
    path: tuple[str, ...]
    """Where the value goes, in the config or in the section that is being changed."""
    value: Any

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else json.dumps(self.value, separators=(",", ":"))
        return f"{KEY}.{self.key}={value}"

    @property
    def name(self) -> str:
        return self.path[0]

    def at(self, *path: str) -> Self:
        return replace(self, path=path)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self}: {problem}")

    def unknown(self, owner: str, valid: Iterable[str], hint: str = "") -> InputError:
        """The error for a `name` that `owner` does not have."""
        names = sorted(set(valid).difference(_DECIDED_ELSEWHERE))
        nearest = get_close_matches(self.name, names, n=3)
        choices = f"Did you mean {' or '.join(nearest)}?" if nearest else f"Valid: {', '.join(names)}."
        return self.error(f"{owner} has no key {self.name}. {choices}{hint}")

    def checked(self, kind: Any) -> Any:
        """The value, which must be of the type `kind`."""
        if len(self.path) > 1:
            raise self.error(f"{self.name} is one value, with no keys inside it.")
        try:
            return TypeAdapter(kind, config=_STRICT).validate_python(self.value)
        except ValidationError as error:
            raise self.error(f"{error.errors()[0]['msg']}.") from None


Overrides = tuple[Override, ...]


def parsed(values: Mapping[str, Any], dropout: float | None) -> Overrides:
    """One override for each value in `model.config`. Refuses those that other settings, such as `dropout`, decide."""
    overrides = tuple(_leaves(values, ""))
    for override in overrides:
        for name in override.path:
            if name in _DECIDED_ELSEWHERE:
                raise override.error(f"it cannot be set, since {_DECIDED_ELSEWHERE[name]}. Leave it out.")
        if dropout is not None and _DROPOUT.search(override.path[-1]):
            raise override.error(f"model.dropout={dropout} sets every dropout rate. Add model.dropout=null.")
        try:
            json.dumps(override.value, allow_nan=False)
        except ValueError:
            raise override.error("a config.json holds only finite numbers.") from None
    return overrides


def _leaves(values: Mapping[str, Any], prefix: str) -> Iterator[Override]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{key}.")
        else:
            yield Override(key, tuple(key.split(".")), value)


def listed(overrides: Iterable[Override]) -> str:
    return ", ".join(map(str, overrides))


def value_of(overrides: Overrides, key: str, default: Any) -> Any:
    return next((override.value for override in overrides if override.key == key), default)


def named_in(problem: str, overrides: Overrides) -> str:
    """The overrides that a message mentions, or else all of them."""
    words = set(re.findall(r"\w+", problem))
    return listed([override for override in overrides if override.path[-1] in words] or overrides)


def renamed(overrides: Iterable[Override], aliases: Mapping[str, str]) -> Overrides:
    """The overrides under the type's own names, such as GPT-2's `n_positions` for `max_position_embeddings`."""
    return tuple(each.at(aliases.get(each.name, each.name), *each.path[1:]) for each in overrides)


def by_path(overrides: Iterable[Override]) -> dict[tuple[str, ...], Override]:
    """Refuses two spellings of one key with different values."""
    found: dict[tuple[str, ...], Override] = {}
    for override in overrides:
        first = found.setdefault(override.path, override)
        if first.value != override.value:
            raise InputError(f"{first} and {override} set the same value. Keep one; `~{KEY}.{first.key}` removes it.")
    return found


def like(override: Override, current: object) -> Override:
    """The override with a whole number in the type of `current`, so that 1e5 can be a length and 1 a rate."""
    value = override.value
    if type(current) is int and isinstance(value, float) and value.is_integer():
        return replace(override, value=int(value))
    if type(current) is float and type(value) is int:
        return replace(override, value=float(value))
    return override


def applied(config: Mapping[str, Any], overrides: Iterable[Override]) -> dict[str, Any]:
    """A copy of `config` with each value at its path."""
    changed = copy.deepcopy(dict(config))
    for (*sections, name), override in by_path(overrides).items():
        inner = changed
        for section in sections:
            if not isinstance(inner.get(section), dict):
                inner[section] = {}
            inner = inner[section]
        inner[name] = override.value
    return changed


def require_window_in_use(overrides: Overrides, config: Mapping[str, Any], layer_types: Collection[str]) -> None:
    """Refuses keys of the sliding window that reach no layer. `layer_types` are those of the overridden `config`."""
    names = {override.name for override in overrides}
    has_only_full_attention = set(layer_types) == {"full_attention"}
    for override in overrides:
        if override.name in _LAYER_PATTERNS and config.get("layer_types") and "layer_types" not in names:
            raise override.error(f"it has no effect, since config.json lists the layer_types. Set {KEY}.layer_types.")
        if override.name in ("sliding_window", "use_sliding_window") and override.value and has_only_full_attention:
            raise override.error(
                "it has no effect, since no layer has a sliding window. Name the layers in layer_types, and set "
                "use_sliding_window=true if the model has that key."
            )
