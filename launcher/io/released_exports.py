"""The files of an export that has no record, as the first releases wrote them.

They are known by how gacc lays them out, which is not how the libraries do, and by having been written together.
Where that leaves doubt, a file is the user's.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from gacc.launcher.io import run_formats

_INDEX = "model.safetensors.index.json"
_ADAPTER_KEYS = ["peft_type", "task_type", "base_model_name_or_path", "r", "lora_alpha", "lora_dropout"]
_ADAPTER_KEYS += ["target_modules", "modules_to_save", "fan_in_fan_out", "bias", "inference_mode"]
_SETTINGS = ("generation_config.json", "chat_template.json", "*processor_config.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_SLACK_S = 2
"""How far the time of a file may lie outside the export's. Some file systems round times to this."""
_LAST_STEP_S = 600
"""The longest that an export can have taken from its weights to its tokenizer."""


def files(out: Path) -> set[Path]:
    with contextlib.suppress(OSError):
        return {path for path in _files(out) if path.is_file() and not path.is_symlink()}
    return set()


def _files(out: Path) -> set[Path]:
    config = out / "adapter_config.json"
    if list(_laid_out(config, "\n") or ()) == _ADAPTER_KEYS:
        weights = {config} | _written_shortly_before([out / "adapter_model.safetensors"], _time(config))
    else:
        config = out / "config.json"
        weights = _streamed_weights(out)
    if not _has_our_tokenizer(out) or _laid_out(config, "\n") is None:
        return weights

    end = _time(out / "tokenizer_config.json")
    if not weights and not _lists_its_added_tokens(out):  # The first release left the weights to the libraries.
        stored = [out / "model.safetensors", *_shards(out, set(out.glob("model-*.safetensors")))]
        weights = _written_shortly_before(stored, end)
    if not weights:
        return set()
    settings = [path for path in _matching(out, _SETTINGS) if _laid_out(path, "\n", "") is not None]
    always_written = _written_between([config, out / "tokenizer.json", out / "tokenizer_config.json"], 0, end)
    optional = _written_between([*settings, *_matching(out, _TEMPLATES)], min(_time(config), end), end)
    return weights | always_written | optional


def _matching(out: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in out.glob(pattern)]


def _streamed_weights(out: Path) -> set[Path]:
    """The weights whose header gacc wrote itself: one file, or shards with their index."""
    streamed = {path for path in out.glob("model*.safetensors") if run_formats.is_streamed_weights(path)}
    if out / "model.safetensors" in streamed:
        return {out / "model.safetensors"}
    return _shards(out, streamed)


def _shards(out: Path, candidates: set[Path]) -> set[Path]:
    """The index and its shards, if all of those are `candidates`."""
    index = _laid_out(out / _INDEX, "\n") or {}
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict):
        return set()
    shards = {out / str(name) for name in weight_map.values()}
    if shards and shards <= candidates:
        return shards | {out / _INDEX}
    return set()


def _has_our_tokenizer(out: Path) -> bool:
    """`save_pretrained` indents `tokenizer.json`, and ends its settings with a line break. gacc does neither."""
    if _laid_out(out / "tokenizer_config.json", "") is None or not (out / "tokenizer.json").is_file():
        return False
    with (out / "tokenizer.json").open("rb") as file:
        return file.read(12) == b'{"version":"'


def _lists_its_added_tokens(out: Path) -> bool:
    """Whether the tokenizer is from the second release, which lists these with their keys in this order."""
    listed = (_laid_out(out / "tokenizer_config.json", "") or {}).get("added_tokens_decoder")
    return isinstance(listed, dict) and all(list(token)[1:2] == ["single_word"] for token in listed.values())


def _laid_out(path: Path, *endings: str) -> dict[str, Any] | None:
    """The JSON object in a file, if that is indented by two spaces and has one of the `endings`."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        text = path.read_text(encoding="utf-8")
        found = json.loads(text)
        if isinstance(found, dict) and text in (json.dumps(found, indent=2) + ending for ending in endings):
            return found
    return None


def _time(path: Path) -> float:
    return path.stat().st_mtime


def _written_between(paths: list[Path], start: float, end: float) -> set[Path]:
    return {path for path in paths if path.is_file() and start - _SLACK_S <= _time(path) <= end + _SLACK_S}


def _written_shortly_before(paths: list[Path], end: float) -> set[Path]:
    return _written_between(paths, end - _LAST_STEP_S, end)
