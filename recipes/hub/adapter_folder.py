"""The files of `model.adapter`: a hub name, a local folder, or a run's copy. Nothing here imports torch."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from gacc.launcher.config import saved
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.recipes.hub import adapter_config, hub, json_file
from gacc.recipes.hub.adapter_config import AdapterConfig

KEY = "model.adapter"
WEIGHTS = "adapter_model.safetensors"
BASE_CONFIG = "base_config.json"
"""The base's `config.json` as `model.config` had changed it, in an adapter that gacc exported."""
COPY = "pretrained/adapter"
"""The folder in a run that holds its copy."""
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json")
_TEMPLATE = "chat_template.jinja"
_SETTINGS = (adapter_config.FILE, BASE_CONFIG, _TEMPLATE, *_VOCABULARIES)


class AdapterFolder:
    def __init__(self, name: str, run_dir: Path | None, others: Iterable[Path | None] = (), key: str = KEY) -> None:
        """A run that has a checkpoint reads its own copy. A new one reads that of `others`, if one began from `name`.

        `key` is what messages call the setting.
        """
        self.name = name
        self._run_dir = run_dir
        self._key = key
        runs = [run for run in others if run is not None and began_from(run, name)]
        if run_dir is not None and run_folder.checkpoints(run_dir):
            runs.insert(0, run_dir)
        self._copy = next((run / COPY for run in runs if (run / COPY / adapter_config.FILE).is_file()), None)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self._key}={self.name}: {problem}")

    def fetch(self, patterns: Iterable[str]) -> Path:
        """A folder with those of the adapter's files that match."""
        return self._copy or hub.fetch(self.name, list(patterns), self._key, self._run_dir)

    @cached_property
    def _folder(self) -> Path:
        return self.fetch(_SETTINGS)

    @cached_property
    def config(self) -> AdapterConfig:
        keys = self.settings(adapter_config.FILE)
        if keys is None:
            raise self.error(f"there is no {adapter_config.FILE}. Name what peft or `gacc export --adapter` wrote.")
        try:
            return adapter_config.parse(keys)
        except adapter_config.Unsupported as problem:
            raise self.error(str(problem)) from None

    def settings(self, name: str) -> dict[str, Any] | None:
        """The content of one of the adapter's JSON files, if it has that."""
        return self.read_json(self._folder / name) if (self._folder / name).is_file() else None

    def read_json(self, path: Path) -> dict[str, Any]:
        return json_file.read(path, self.error)

    def weights(self) -> Path:
        path = self.fetch([WEIGHTS]) / WEIGHTS
        if not path.is_file():
            raise self.error(
                f"there is no {WEIGHTS}. gacc reads no pickled weights; `save_pretrained` in peft writes them as "
                "safetensors."
            )
        return path

    @property
    def tokenizer(self) -> str | None:
        """The name to load the adapter's tokenizer by, if it has one."""
        if not any((self._folder / name).is_file() for name in _VOCABULARIES):
            return None
        return self.name if self._copy is None else str(self._copy)

    @property
    def template(self) -> Path | None:
        """The file of the adapter's chat template, if it has one."""
        path = self._folder / _TEMPLATE
        return path if path.is_file() else None


def began_from(run: Path, name: str) -> bool:
    """Whether a run's config has `name` for its adapter."""
    return saved_value(run, KEY) == name


def saved_value(run: Path, key: str) -> object:
    """A value in a run's config. None if a crash has damaged that, since a full command line can still resume."""
    try:
        return saved.value(saved.read(run), key)
    except InputError:
        return None
