"""The files of `model.pretrained`: a hub name or a local folder."""

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gacc.launcher.checkpoint import shelf
from gacc.launcher.errors import InputError
from gacc.recipes import hub
from gacc.recipes.files import write_atomically

log = logging.getLogger(__name__)

KEY = "model.pretrained"
SETTINGS = ("config.json", "generation_config.json")
WHOLE, INDEX, SHARDS = "model.safetensors", "model.safetensors.index.json", "model-*.safetensors"


class Pretrained:
    """Reads nothing until asked. A run that has a checkpoint goes on even if the files are gone."""

    def __init__(self, name: str, run_dir: Path | None) -> None:
        self.name = name
        self._copy = run_dir / "pretrained" if run_dir else None
        self._resumes = run_dir is not None and bool(shelf.listing(run_dir))

    def error(self, problem: str) -> InputError:
        return InputError(f"{KEY}={self.name}: {problem}")

    @cached_property
    def settings_folder(self) -> Path:
        """The folder that holds `config.json`."""
        if self._copy and self._resumes:
            source = self._copy / "source.txt"
            if source.is_file() and source.read_bytes() == self.name.encode():
                return self._copy
        folder = hub.fetch(self.name, list(SETTINGS), KEY)
        if not (folder / "config.json").is_file():
            self._refuse_a_run(folder)
            raise self.error("there is no config.json. Name a Hugging Face model, or a folder from `gacc export`.")
        return folder

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._json(self.settings_folder / "config.json")

    def labels(self) -> list[str]:
        """The outputs of its classifier, in order. Empty if it has none."""
        names = self.config.get("id2label")
        if not isinstance(names, dict) or "ForSequenceClassification" not in str(self.config.get("architectures")):
            return []
        return [str(names.get(str(index))) for index in range(len(names))]

    def keep_settings(self) -> None:
        if self._copy and not self._resumes:
            for name in SETTINGS:
                if (path := self.settings_folder / name).is_file():
                    write_atomically(self._copy / name, json.dumps(self._json(path), indent=2))
            write_atomically(self._copy / "source.txt", self.name)

    def weights_folder(self) -> Path | None:
        """None if the weights are gone and the run has its own."""
        try:
            folder = hub.fetch(self.name, [*SETTINGS, WHOLE, INDEX, SHARDS], KEY)
            if not (folder / WHOLE).is_file() and not (folder / INDEX).is_file():
                self._refuse_a_run(folder)
                raise self.error(
                    f"there is no {WHOLE}. gacc reads no pickled weights; `save_pretrained` in transformers "
                    "writes them as safetensors."
                )
        except InputError:
            if not self._resumes:
                raise
            log.info("The weights of %s=%s are out of reach, and the checkpoint replaces them.", KEY, self.name)
            return None
        return folder

    def weights(self) -> dict[str, Tensor] | None:
        if (folder := self.weights_folder()) is None:
            return None
        whole = (folder / WHOLE).is_file()
        names = [WHOLE] if whole else sorted(set(self._json(folder / INDEX).get("weight_map", {}).values()))
        tensors: dict[str, Tensor] = {}
        for name in names:
            try:
                tensors |= load_file(folder / name)
            except (OSError, SafetensorError) as error:
                raise self.error(f"cannot read {folder / name}: {error}. Fetch or copy it again.") from None
        return tensors

    def _refuse_a_run(self, folder: Path) -> None:
        if shelf.listing(folder):
            raise self.error("this is a run folder. Use checkpoint.init_from, or name what `gacc export` makes of it.")

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            found = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise self.error(f"cannot read {path}: {error}.") from None
        if not isinstance(found, dict):
            raise self.error(f"{path} does not hold a JSON object.")
        return found
