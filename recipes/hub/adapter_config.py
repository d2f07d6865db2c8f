"""The `adapter_config.json` of a `peft` adapter: the settings that gacc follows, and those that it refuses."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from gacc.launcher.config.nodes import Fraction

FILE = "adapter_config.json"

_HARMLESS = frozenset(
    {"auto_mapping", "eva_config", "fan_in_fan_out", "inference_mode", "layers_pattern", "megatron_core"}
    | {"peft_version", "qalora_group_size", "runtime_config", "task_type"}
)
"""Keys that change nothing in what a saved adapter computes."""
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # The others also change the base's weights.
}
_MEANINGS = {
    "peft_type": "another method than LoRA",
    "use_dora": "DoRA",
    "rank_pattern": "a rank for each layer",
    "alpha_pattern": "an alpha for each layer",
    "bias": "trained biases",
    "lora_bias": "a bias in each adapter",
    "init_lora_weights": "an initialisation that changes the base's weights",
}

_TokenIds = list[Annotated[int, Field(ge=0)]]


class Unsupported(Exception):
    """Why gacc cannot go on from an adapter, as a sentence."""


class AdapterConfig(BaseModel, frozen=True):
    """The defaults are those of `peft`."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Annotated[int, Field(ge=1, le=65_536)] = 8
    lora_alpha: Annotated[float, Field(gt=0, le=1e9)] = 8
    lora_dropout: Fraction = 0.0
    use_rslora: bool = False
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: _TokenIds | dict[str, _TokenIds] | None = None
    ensure_weight_tying: bool = False


def parse(keys: dict[str, Any]) -> AdapterConfig:
    """Refuses any key that is switched on and that gacc does not know, since `peft` keeps adding variants."""
    if not keys.get("peft_type"):
        raise Unsupported(f"its {FILE} has no peft_type, so peft did not write it.")
    for name in sorted(keys, key=lambda name: name != "peft_type"):
        value = keys[name]
        if name in AdapterConfig.model_fields or name in _HARMLESS or not value:
            continue
        if value not in _PLAIN_VALUES.get(name, ()):
            meaning = f" ({_MEANINGS[name]})" if name in _MEANINGS else ""
            raise Unsupported(
                f"its {FILE} has {name}={json.dumps(value)[:80]}{meaning}, which gacc does not compute. "
                "Merge the adapter with peft's merge_and_unload, and name the merged model."
            )
    try:
        return AdapterConfig.model_validate({name: value for name, value in keys.items() if value is not None})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise Unsupported(f"its {FILE} has {name}={json.dumps(keys[name])[:80]}, which is no valid value.") from None
