"""The keys of `model.config` for gacc's own Llama, checked without `transformers`."""

from typing import Any

from gacc.recipes.backbones.llama.config import TYPES
from gacc.recipes.backbones.llama.harmless import is_harmless
from gacc.recipes.hub import rope_overrides
from gacc.recipes.hub.model_config import ModelConfig
from gacc.recipes.hub.overrides import FOR_GENERATION, Overrides, applied, like

SIZES = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "intermediate_size": "ffn",
}
"""The keys of `config.json` that a key of `model` sets."""


def overridden(source: ModelConfig) -> dict[str, Any]:
    """The stored keys with the overrides. Those of a type that `transformers` must build are left to it."""
    stored = source.stored_config
    model_type = str(stored.get("model_type"))
    if model_type not in TYPES:
        return stored
    fields = TYPES[model_type].model_fields
    kinds = {name: field.rebuild_annotation() for name, field in fields.items()}
    kinds |= {"hidden_act": str, **FOR_GENERATION}
    rotary = tuple(override for override in source.overrides if override.name in rope_overrides.KEYS)
    plain = []
    for override in source.overrides:
        if override in rotary:
            continue
        if override.name in kinds:
            override = like(override, _default(model_type, override.name))
            override.checked(kinds[override.name])
        elif override.name not in stored or is_harmless(override.name, override.value):
            raise override.unknown(f"a {model_type} config", kinds)
        plain.append(override)
    length = stored.get(rope_overrides.LENGTH, _default(model_type, rope_overrides.LENGTH))
    return rope_overrides.applied(applied(stored, plain), rotary, rope_overrides.in_file(stored), length)


def changes_rope(overrides: Overrides) -> tuple[bool, bool]:
    """Whether the overrides set the rotary base, and whether they may change the scaling."""
    theta = [override for override in overrides if override.path[-1] == "rope_theta"]
    others = [override for override in overrides if override not in theta]
    return bool(theta), any(override.name in (*rope_overrides.SECTIONS, rope_overrides.LENGTH) for override in others)


def _default(model_type: str, name: str) -> object:
    field = TYPES[model_type].model_fields.get(name)
    return None if field is None else field.default
