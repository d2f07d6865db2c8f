"""The config keys that a `peft` adapter decides. They are set as a config is composed, so nothing here imports torch.

`model.pretrained=ADAPTER` becomes `model.pretrained=BASE model.adapter=ADAPTER`, with the adapter's `lora` keys.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gacc.launcher.config import saved
from gacc.launcher.config.nodes import Draft
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded
from gacc.recipes.hub import adapter_config, hub
from gacc.recipes.hub.adapter_folder import BASE_CONFIG, KEY, AdapterFolder, began_from, saved_value

_PRETRAINED = "model.pretrained"
_REVISION = "model.revision"
_RUN_KEYS = ("run.dir", "checkpoint.branch_from", "checkpoint.init_from")
_CONFIGS = ["config.json", adapter_config.FILE]
_MODEL_WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]


def complete(draft: Draft) -> dict[str, Any]:
    """The values to give the config, by their dotted keys. Empty if it names no adapter."""
    pretrained = _text(draft, _PRETRAINED)
    task = draft.tree.get("task")
    if pretrained is None or not isinstance(task, dict) or not isinstance(task.get("model"), dict):
        return {}
    runs = _runs(draft)
    revision = _text(draft, _REVISION)
    name = pretrained if revision is None else f"{pretrained}@{revision}"

    earlier = next((run for run in runs if began_from(run, name)), None)
    if earlier is not None:  # The same command again, for which the adapter need not be there any more.
        base = {key: saved_value(earlier, key) for key in (_PRETRAINED, _REVISION)}
        overrides = _unset_overrides(draft, saved_value(earlier, "model.config"))
        return {KEY: name} | base | overrides | _lora_keys(draft, AdapterFolder(name, None, runs, _PRETRAINED))

    if _is_adapter(draft, pretrained, name, runs):
        if _text(draft, KEY) is not None and KEY in draft.set_by_user:
            raise InputError(f"{_PRETRAINED}={name} and {KEY} are both adapters. Name the base in the first.")
        adapter = AdapterFolder(name, None, key=_PRETRAINED)
        lora = _lora_keys(draft, adapter)
        base = _base_keys(adapter)
        return {KEY: name} | base | _overrides(draft, adapter, base) | lora

    name_of_adapter = _text(draft, KEY)
    if name_of_adapter is None or not (draft.may_fetch or expanded(name_of_adapter).exists()):
        return {}
    adapter = AdapterFolder(name_of_adapter, None, runs)
    if any(began_from(run, name_of_adapter) for run in runs) and KEY not in draft.set_by_user:
        return _lora_keys(draft, adapter)  # A saved config has the rest.
    return _lora_keys(draft, adapter) | _overrides(draft, adapter, {_PRETRAINED: pretrained, _REVISION: revision})


def _text(draft: Draft, key: str) -> str | None:
    """A key's value, unless it is one that validating will refuse."""
    value = saved.value(draft.tree, key)
    return value if isinstance(value, str) and value else None


def _runs(draft: Draft) -> list[Path]:
    """The runs with checkpoints that the config goes on or starts from."""
    named = (_text(draft, key) for key in _RUN_KEYS)
    runs = (run_folder.named_by(expanded(name)) for name in named if name is not None)
    return [run for run in runs if run is not None]


def _is_adapter(draft: Draft, pretrained: str, name: str, runs: list[Path]) -> bool:
    """Whether `model.pretrained` has an adapter and no model. The task reports one that is out of reach."""
    if any(saved_value(run, _PRETRAINED) == pretrained for run in runs):
        return False
    folder = hub.local(pretrained, _PRETRAINED)
    if folder.is_dir() and name != pretrained:  # A folder has no revision, which the task reports.
        return False
    if not folder.is_dir():
        is_new = _PRETRAINED in draft.set_by_user  # A shipped recipe and a saved config name a whole model.
        if not (is_new and draft.may_fetch and hub.is_name(name)):
            return False
        folder = hub.fetch(name, _CONFIGS, _PRETRAINED, optional=True)
    if not (folder / adapter_config.FILE).is_file():
        return False
    folder = hub.fetch(name, _MODEL_WEIGHTS, _PRETRAINED, optional=True)
    return not any((folder / file).is_file() for file in _MODEL_WEIGHTS)


def _base_keys(adapter: AdapterFolder) -> dict[str, Any]:
    base = adapter.config.base_model_name_or_path
    fix = f"Name the base yourself: {_PRETRAINED}=BASE {KEY}={adapter.name}"
    if not base:
        raise adapter.error(f"its {adapter_config.FILE} names no base model. {fix}")
    if hub.local(base, _PRETRAINED).is_dir():
        return {_PRETRAINED: base, _REVISION: None}
    if not hub.is_name(base):
        raise adapter.error(f"its base model, {base}, is not there. {fix}")
    keys = {_PRETRAINED: base, _REVISION: adapter.config.revision}
    if not (_base_folder(keys) / "config.json").is_file():
        raise adapter.error(f"its base model, {base}, is no local folder, and the hub does not give it. {fix}")
    return keys


def _base_folder(keys: Mapping[str, Any]) -> Path:
    name = "@".join(filter(None, (keys[_PRETRAINED], keys[_REVISION])))
    return hub.fetch(name, _CONFIGS, _PRETRAINED, optional=True)


def _overrides(draft: Draft, adapter: AdapterFolder, base: Mapping[str, Any]) -> dict[str, Any]:
    """`model.config`, with what the run that exported the adapter had set there."""
    trained_with = adapter.settings(BASE_CONFIG)
    if trained_with is None:
        return {}
    stored = adapter.read_json(_base_folder(base) / "config.json")
    return _unset_overrides(draft, _changes(stored, trained_with))


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for key, value in after.items():
        if key == "text_config" and isinstance(value, dict):
            value = _changes(before.get(key) or {}, value)
            if not value:
                continue
        if value != before.get(key):
            changes[key] = value
    return changes


def _unset_overrides(draft: Draft, overrides: Any) -> dict[str, Any]:
    """`model.config` with `overrides` beneath the user's own keys."""
    own = saved.value(draft.tree, "model.config")
    return {"model.config": overrides | own} if overrides and isinstance(own, dict) else {}


def _lora_keys(draft: Draft, adapter: AdapterFolder) -> dict[str, Any]:
    """Refuses a value of the user's that is not the adapter's. The build checks `lora.targets` and `also_train`."""
    if saved.value(draft.tree, "model.init") == "random":
        raise adapter.error("an adapter fits only its base's weights. Leave model.init=random out.")
    config = adapter.config
    values = {
        "lora.rank": config.r,
        "lora.alpha": config.lora_alpha,
        "lora.dropout": config.lora_dropout,
        "lora.rslora": config.use_rslora,
    }
    for key, value in values.items():
        own = saved.value(draft.tree, key)
        is_left_open = key not in draft.set_by_user or (key == "lora.alpha" and own is None)
        if not is_left_open and own != value:
            raise adapter.error(
                f"the adapter has {key}={json.dumps(value)}, and this sets {json.dumps(own)}. Leave the key out."
            )
    return values
