"""Overrides of the rotary settings, which `config.json` spells in two ways.

`rope_parameters` is the newer spelling. The older is `rope_theta` beside `rope_scaling`, and it wins in `transformers`.
So an override in either spelling changes the settings that are in force. Those are then written as `rope_parameters`,
and in the older spelling too unless the file has only the newer.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field

from gacc.recipes.hub.overrides import KEY, Override, Overrides, by_path, like

log = logging.getLogger(__name__)

SECTIONS = ("rope_parameters", "rope_scaling")
KEYS = (*SECTIONS, "rope_theta", "partial_rotary_factor")
LENGTH = "max_position_embeddings"

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_FULL = "full_attention"
_Positive = Annotated[float, Field(gt=0)]
_NonNegative = Annotated[float, Field(ge=0)]
_YARN = {
    "attention_factor": _Positive | None,
    "truncate": bool,
    **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), _NonNegative | None),
}
_LONGROPE = {"attention_factor": _Positive | None, "short_factor": list[_Positive], "long_factor": list[_Positive]}
_BLENDED = {"factor": _Positive, _ORIGINAL_LENGTH: Annotated[int, Field(ge=1)]}
_SCALING: dict[str, dict[str, Any]] = {
    "default": {},
    "linear": {"factor": _Positive},
    "dynamic": {"factor": _Positive},
    "proportional": {"factor": _Positive},
    "llama3": {**_BLENDED, "low_freq_factor": _Positive, "high_freq_factor": _Positive},
    "yarn": {**_BLENDED, **_YARN},
    "longrope": {**_BLENDED, **_LONGROPE},
}
"""The keys that each `rope_type` reads, with their types."""
_SCALING_KEYS = {key for keys in _SCALING.values() for key in keys}
_RopeType = Literal["default", "linear", "dynamic", "proportional", "llama3", "yarn", "longrope"]
_COPIES = {
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
    "rotary_emb_base": "rope_theta",
    "global_rope_theta": "rope_theta",
    _ORIGINAL_LENGTH: _ORIGINAL_LENGTH,
}
"""Older keys at the top of some types' files, each with the parameter that it repeats."""
_SLIDING_THETAS = ("rope_local_base_freq", "local_rope_theta")


def in_file(config: Mapping[str, Any]) -> dict[str, Any]:
    """The rotary settings in force in a `config.json` that has one set of them."""
    section = config.get("rope_scaling") or config.get("rope_parameters")
    parameters = dict(section) if isinstance(section, dict) else {}
    parameters.setdefault("rope_type", parameters.get("type", "default"))
    if config.get("rope_theta") is not None:
        parameters.setdefault("rope_theta", config["rope_theta"])
    return parameters


def applied(
    config: Mapping[str, Any], overrides: Overrides, in_force: Mapping[str, Any], stored_length: object
) -> dict[str, Any]:
    """A copy of `config` with the rotary `overrides`. `in_force` is `rope_parameters` as the model had them."""
    if not overrides:
        return dict(config)
    changes = tuple(map(_in_parameters, overrides))
    lengths = stored_length, config.get(LENGTH, stored_length)
    if any(isinstance(value, dict) for value in in_force.values()):
        return _with_layers(config, _changed_layers(in_force, changes, lengths))
    parameters = _changed(in_force, changes, lengths)
    older = _older_spelling(config, parameters)
    if config.get("rope_parameters") and not config.keys() & {"rope_theta", "rope_scaling"}:
        older = {key: value for key, value in older.items() if key in config}
    return {**config, **older, "rope_parameters": parameters}


def _in_parameters(override: Override) -> Override:
    """The override with its path inside `rope_parameters`."""
    if override.name not in SECTIONS:
        return override
    if len(override.path) > 1:
        return override.at(*("rope_type" if name == "type" else name for name in override.path[1:]))
    if override.value is not None:
        raise override.error(f"{override.name} takes a mapping, such as {{rope_type:linear,factor:2}}, or null.")
    return replace(override, path=("rope_type",), value="default")


def _changed_layers(in_force: Mapping[str, Any], changes: Overrides, lengths: tuple[Any, Any]) -> dict[str, Any]:
    """Changes a model that has settings for each kind of layer. A key that names no kind is for full attention."""
    kinds = [kind for kind, parameters in in_force.items() if isinstance(parameters, dict)]
    by_kind: dict[str, Overrides] = {}
    for change in changes:
        if change.name in kinds and len(change.path) > 1:
            by_kind[change.name] = (*by_kind.get(change.name, ()), change.at(*change.path[1:]))
        elif len(change.path) == 1 and _FULL in kinds:
            by_kind[_FULL] = (*by_kind.get(_FULL, ()), change)
        else:
            raise change.error(f"this model has rope_parameters for each of {', '.join(kinds)}. Name one of them.")
    changed = {kind: _changed(in_force[kind], of_kind, lengths) for kind, of_kind in by_kind.items()}
    return copy.deepcopy({**in_force, **changed})


def _changed(in_force: Mapping[str, Any], changes: Overrides, lengths: tuple[Any, Any]) -> dict[str, Any]:
    by_name = {change.name: change for change in by_path(changes).values()}
    parameters = dict(in_force)
    implies_yarn = "factor" in by_name and "rope_type" not in by_name and parameters.get("rope_type") == "default"
    if implies_yarn:
        parameters = _of_type(parameters, "yarn")
    elif "rope_type" in by_name:
        parameters = _of_type(parameters, by_name.pop("rope_type").checked(_RopeType))

    kinds = _kinds(parameters)
    for name, change in by_name.items():
        if name not in kinds:
            raise change.unknown(f"rope_type={parameters['rope_type']}", [*kinds, "rope_type"])
        parameters[name] = (like(change, 1) if name == _ORIGINAL_LENGTH else change).checked(kinds[name])

    stored_length, length = lengths
    if implies_yarn:
        if isinstance(stored_length, int) and isinstance(length, int):
            unscaled = length if length == stored_length else round(length / parameters["factor"])
            parameters.setdefault(_ORIGINAL_LENGTH, min(stored_length, unscaled))
        _warn_once(
            f"{by_name['factor']} names no rope_type, so it is YaRN's, from an original length of "
            f"{parameters.get(_ORIGINAL_LENGTH)}. Set rope_type and {_ORIGINAL_LENGTH} beside it to choose."
        )
    elif _ORIGINAL_LENGTH in kinds and _ORIGINAL_LENGTH not in parameters and length != stored_length:
        _warn_once(
            f"rope_type={parameters['rope_type']} takes the new {LENGTH}={length} as the length that it scales from. "
            f"For the length before, set {KEY}.rope_parameters.{_ORIGINAL_LENGTH}."
        )
    return parameters


def _of_type(parameters: Mapping[str, Any], rope_type: str) -> dict[str, Any]:
    """The parameters for another `rope_type`, without those that only other types read."""
    kept = {key: value for key, value in parameters.items() if key in _SCALING[rope_type] or key not in _SCALING_KEYS}
    if "type" in kept:
        kept["type"] = rope_type
    return kept | {"rope_type": rope_type}


def _kinds(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The type of each key that can be set. A model may have keys of its own, such as `mrope_section`."""
    rope_type = str(parameters.get("rope_type"))
    unread = {"type", "rope_type", *(_SCALING_KEYS if rope_type in _SCALING else ())}
    own: dict[str, Any] = {key: type(value) for key, value in parameters.items() if key not in unread}
    if "partial_rotary_factor" in own:
        own["partial_rotary_factor"] = Annotated[float, Field(gt=0, le=1)]
    return {**own, "rope_theta": Annotated[float, Field(gt=1)], **_SCALING.get(rope_type, {})}


def _older_spelling(config: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    older = {key: parameters[name] for key, name in _COPIES.items() if key in config and name in parameters}
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    if "rope_theta" in parameters:
        older["rope_theta"] = parameters["rope_theta"]
    return older | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


def _with_layers(config: Mapping[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Each such type has older keys of its own, so only those that the file has are written."""
    older = _older_spelling(config, parameters.get(_FULL) or {})
    sliding = parameters.get("sliding_attention") or {}
    if "rope_theta" in sliding:
        older |= dict.fromkeys(_SLIDING_THETAS, sliding["rope_theta"])
    return {**config, **{key: value for key, value in older.items() if key in config}, "rope_parameters": parameters}


@cache
def _warn_once(message: str) -> None:
    """A config is worked out several times in a run."""
    log.warning("%s", message)
