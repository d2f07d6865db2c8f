"""The files of `model.pretrained`: a hub name or a local folder."""

import contextlib
import glob
import json
import logging
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from gacc.launcher.checkpoint import base
from gacc.launcher.checkpoint.lazy_state import INDEX, WHOLE
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, run_folder
from gacc.recipes.hub import adapter_config, companions, hub, json_file, library_config
from gacc.recipes.hub.adapter_folder import AdapterFolder
from gacc.recipes.hub.model_config import Apply, ModelConfig
from gacc.recipes.hub.overrides import Overrides
from gacc.recipes.hub.quantisation import Quantisation, Unreadable, declared, refusal

log = logging.getLogger(__name__)

KEY = "model.pretrained"
GENERATION = "generation_config.json"
PROCESSORS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
SETTINGS = ("config.json", GENERATION, *PROCESSORS)
COPY = "pretrained"
"""The folder in a run that holds its copy of the settings."""
_GGUF = ".gguf"
_NAMES_FILE = "source.txt"
_VOCAB_SIZE_FILE = "vocab_size.json"


class Pretrained(ModelConfig):
    """The settings and weights of `model.pretrained`, read only when asked for.

    A run that has a checkpoint goes on even if the files are gone, unless they are the base of its LoRA adapter.
    """

    def __init__(
        self,
        name: str,
        run_dir: Path | None,
        with_weights: bool = True,
        overrides: Overrides = (),
        apply: Apply = library_config.overridden,
        adapter: AdapterFolder | None = None,
    ) -> None:
        super().__init__(overrides, apply)
        self.name = name
        self.adapter = adapter
        self.with_weights = with_weights
        self.run_dir = run_dir
        self._copy = None if run_dir is None else run_dir / COPY
        self.resumes = run_dir is not None and bool(run_folder.checkpoints(run_dir))

    def error(self, problem: str) -> InputError:
        return InputError(f"{KEY}={self.name}: {problem}")

    @property
    def tokenizer_name(self) -> str:
        """The name to load the tokenizer by. An adapter's own comes before its base's."""
        return self.name if self.adapter is None else self.adapter.tokenizer or self.name

    @cached_property
    def settings_folder(self) -> Path:
        """The folder that holds `config.json`."""
        if self._copy is not None and self.resumes and self.name.encode() in self._kept_names():
            return self._copy
        if self.name.endswith(_GGUF) and not hub.local(self.name, KEY, self.run_dir).is_dir():
            raise self.error(refusal("GGUF"))
        folder = self._fetch_settings()
        if not (folder / "config.json").is_file():
            self._refuse_other_folders(folder)
            raise self.error("there is no config.json. Name a Hugging Face model, or a folder from `gacc export`.")
        return folder

    def _fetch_settings(self) -> Path:
        return hub.fetch(self.name, list(SETTINGS), KEY, self.run_dir)

    def _kept_names(self) -> list[bytes]:
        """The values of `model.pretrained` that the run's copy of the settings stands for."""
        if self._copy is None:
            return []
        path = self._copy / _NAMES_FILE
        return path.read_bytes().split(b"\n") if path.is_file() else []

    @cached_property
    def stored_config(self) -> dict[str, Any]:
        config = self.read_json(self.settings_folder / "config.json")
        self._quantisation_in(config)  # So `gacc plan`, which reads no weights, refuses what a run would.
        return config

    @cached_property
    def quantisation(self) -> Quantisation | None:
        """How the weights are quantised. None if they are not, or if the run does not read them."""
        return self._quantisation_in(self.config)

    def _quantisation_in(self, config: dict[str, Any]) -> Quantisation | None:
        if not self.with_weights:
            return None
        try:
            return declared(config)
        except Unreadable as problem:
            raise self.error(str(problem)) from None

    def settings(self, name: str) -> dict[str, Any] | None:
        """The content of one of `SETTINGS`, if the model has that file."""
        path = self.settings_folder / name
        if not path.is_file() and self._reads_a_partial_copy():
            with contextlib.suppress(InputError):
                path = self._fetch_settings() / name
        return self.read_json(path) if path.is_file() else None

    def _reads_a_partial_copy(self) -> bool:
        """Older runs, which have no `vocab_size.json`, copied only two of the settings files."""
        return self.settings_folder == self._copy and not (self.settings_folder / _VOCAB_SIZE_FILE).exists()

    def saved_vocab_size(self, run_dir: Path | None) -> int | None:
        """The vocabulary size that a run saved for its weights, if any. Added tokens may have grown it."""
        if run_dir is None:
            return None
        path = run_dir / COPY / _VOCAB_SIZE_FILE
        return int(self.read_json(path)["vocab_size"]) if path.is_file() else None

    def labels(self, row_labels: list[str]) -> list[str]:
        """The labels of the model's classifier, in order. Empty if it has none.

        A placeholder such as `LABEL_0` becomes `0`, unless the rows use the model's labels as they are.
        """
        if "ForSequenceClassification" not in str(self.config.get("architectures")):
            return []
        names = self.config.get("id2label")
        if not isinstance(names, dict):  # `save_pretrained` leaves out the default.
            names = {"0": "LABEL_0", "1": "LABEL_1"}
        labels = [str(names.get(str(index))) for index in range(len(names))]
        if set(labels) & set(row_labels):
            return labels
        return [re.sub(r"^LABEL_(?=\d+$)", "", label) for label in labels]

    def save_settings(self, vocab_size: int) -> None:
        """Copies the settings into a new run's folder, so that it can resume and export without the source."""
        if self.run_dir is None:
            return
        if self.resumes:
            self._record_new_name(self.run_dir)
            return
        with run_files.adding(self.run_dir) as draft:
            copy = draft / COPY
            copy.mkdir()
            for name in SETTINGS:
                path = self.settings_folder / name
                earlier_copy = self.run_dir / COPY / name
                if path.is_file():
                    (copy / name).write_text(json.dumps(self.read_json(path), indent=2))
                elif run_files.is_ours(self.run_dir, earlier_copy):
                    earlier_copy.unlink(missing_ok=True)
            (copy / _VOCAB_SIZE_FILE).write_text(json.dumps({"vocab_size": vocab_size}))
            (copy / _NAMES_FILE).write_text(self.name, encoding="utf-8")

    def _record_new_name(self, run_dir: Path) -> None:
        """A resume may name the same source in another place. The run's copy then stands for that name too."""
        kept = run_dir / COPY
        is_training = (run_dir / run_files.LOCK_OWNER).exists()  # `gacc eval` and `gacc export` only read a run.
        if self.settings_folder == kept or not self.has_saved_settings or not is_training:
            return
        copies = {name: self.read_json(kept / name) for name in SETTINGS if (kept / name).is_file()}
        if any(self.settings(name) != settings for name, settings in copies.items()):
            return
        names = [*self._kept_names(), self.name.encode()]
        with run_files.adding(run_dir) as draft:
            (draft / COPY).mkdir()
            (draft / COPY / _NAMES_FILE).write_bytes(b"\n".join(names))

    @property
    def has_saved_settings(self) -> bool:
        return bool(self._kept_names())

    def files_folder(self) -> Path | None:
        """The folder that holds the files which an export copies, fetched if need be. None if they are gone."""
        with contextlib.suppress(InputError):
            folder = hub.fetch(self.name, list(companions.PATTERNS), KEY, self.run_dir, optional=True)
            if folder.is_dir():
                return folder
        return None

    def weights_folder(self) -> Path | None:
        """The folder that holds the weights, fetched if need be.

        None under `model.init=random`, or if they are gone and the run has a checkpoint.
        """
        if not self.with_weights:
            return None
        try:
            return self._fetch_weights()
        except InputError:
            if self.run_dir is None or not self.resumes or base.is_needed_by(self.run_dir):
                raise
            log.info("The weights of %s=%s are out of reach, and the checkpoint replaces them.", KEY, self.name)
            return None

    def _fetch_weights(self) -> Path:
        self._quantisation_in(self.config)  # The weights of a format that is refused are not worth fetching.
        folder = hub.fetch(self.name, [WHOLE, INDEX], KEY, self.run_dir)
        if not (folder / WHOLE).is_file() and not (folder / INDEX).is_file():
            self._refuse_other_folders(folder)
            raise self.error(
                f"there is no {WHOLE}. gacc reads no pickled weights; `save_pretrained` in transformers "
                "writes them as safetensors."
            )
        shards = self.files(folder)
        if shards != [WHOLE]:
            hub.fetch(self.name, [glob.escape(shard) for shard in shards], KEY, self.run_dir)
        for shard in shards:
            if not (folder / shard).is_file():
                raise self.error(f"{INDEX} names {shard}, which is not there. Fetch or copy it again.")
        return folder

    def files(self, folder: Path) -> list[str]:
        """The names of the safetensors files that hold the weights."""
        if (folder / WHOLE).is_file():
            return [WHOLE]
        weight_map = self.read_json(folder / INDEX).get("weight_map")
        names = list(weight_map.values()) if isinstance(weight_map, dict) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise self.error(f"{folder / INDEX} has no weight_map from tensors to files. Fetch or copy it again.")
        return sorted(set(names))

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            raise self.error(f"cannot read {path}: {error}. Fetch or copy it again.") from None

    def _refuse_other_folders(self, folder: Path) -> None:
        """Says what a folder is, if it has no model that gacc reads. Of one on the hub, only the name can tell."""
        if any(folder.glob(f"*{_GGUF}")) or self.name.upper().endswith("-GGUF"):
            raise self.error(refusal("GGUF"))
        if (folder / adapter_config.FILE).is_file():
            raise self.error("this is a peft adapter, and a whole model is needed here. Name the merged model.")
        if run_folder.checkpoints(folder):
            raise self.error("this is a run folder. Use checkpoint.init_from, or name what `gacc export` makes of it.")

    def read_json(self, path: Path) -> dict[str, Any]:
        return json_file.read(path, self.error)


class Borrowed(Pretrained):
    """A second model, of which the run keeps only the commit. So every start needs its files."""

    def __init__(self, name: str, run_dir: Path | None) -> None:
        super().__init__(name, run_dir)
        self._copy = None
        self.resumes = False

    def save_settings(self, vocab_size: int) -> None:
        pass
