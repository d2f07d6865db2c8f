"""What a run keeps of its data: the tokenizer and the label names, which its weights belong to."""

import json
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files
from gacc.recipes.data.edition import CURRENT, Edition, edition_of_run
from gacc.recipes.data.tokenizers import loading, tokenizer_files
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.hub import locations

_PATH_SETTINGS = ("pretrained", "tokenizer", "chat_template")


class RunAssets:
    """The tokenizer and the label names saved in a run's folder.

    Until the run has a checkpoint nothing depends on them, and a start with other settings replaces them.
    """

    def __init__(self, run_dir: Path, settings: dict[str, Any]) -> None:
        self._run = run_dir
        self._record = run_dir / locations.RECORD
        self._folder = self._record.parent
        paths = locations.resolved((settings[key] for key in _PATH_SETTINGS if settings.get(key)), run_dir)
        self._settings = settings | {"rules": CURRENT.number, locations.KEY: paths}

    def has_weights(self) -> bool:
        return any(self._run.glob("checkpoints/step-*"))

    def trained_with(self) -> dict[str, Any] | None:
        """The settings that the run's weights were trained with. None if it has no weights."""
        return _read(self._record) if self.has_weights() else None

    def edition(self) -> Edition:
        """The rules that the run's weights were trained by. A run with none takes today's."""
        record = self.trained_with()
        return CURRENT if record is None else edition_of_run(record.get("rules", 1), self._run)

    def tokenizer(self) -> Tokenizer | None:
        """The saved tokenizer. None if there is none, or if the settings now ask for another."""
        changed = self._changed()
        if changed is None:
            return None
        if self.day() and not self.has_weights():  # Its chat template may be stale.
            return None
        if self._settings["tokenizer"] is None:
            changed -= {"tokenizer"}
        if self.has_weights():  # Then only a key that asks for another tokenizer counts.
            changed &= {key for key in ("tokenizer", "vocab_size") if self._settings[key] is not None}
        return None if changed else self._load()

    def kept_for(self, named: Tokenizer) -> Tokenizer:
        """The tokenizer to use where the settings give `named`. A run that has weights keeps its own, or refuses."""
        if not self.has_weights() or self._changed() is None:
            return named
        kept = self._load()
        added = kept.backend.get_added_tokens_decoder()
        grown = named.with_added([added[id] for id in sorted(added)])  # A chat template may have added some.
        # The releases let the tokenizer's class decide how text is split, so the same files may now split otherwise.
        was_rebuilt = not self.edition().trains_as_served and named.vocabulary_digest == kept.vocabulary_digest
        if grown.digest != kept.digest and not was_rebuilt:
            raise InputError(
                f"The weights in {self._run} belong to the tokenizer kept there, and data.tokenizer or "
                "data.vocab_size now gives another. Set both to null, or use another run.dir."
            )
        return kept

    def save_tokenizer(self, tokenizer: Tokenizer) -> None:
        changed = self._changed()
        is_missing = changed is None
        is_stale = bool(changed) and not self.has_weights()
        if (is_missing or is_stale) and self._may_write():
            self._save(tokenizer, self._settings)

    def save_chat(self, tokenizer: Tokenizer, day: str) -> None:
        """Saves the tokenizer with the chat template that the run renders with, and the date that this may write."""
        self._save(tokenizer, self._settings | {"day": day})

    def _save(self, tokenizer: Tokenizer, record: dict[str, Any]) -> None:
        with run_files.adding(self._run, replaced=self._folder.name, last=self._record) as draft:
            tokenizer.save(draft / self._folder.name)
            if tokenizer.source is not None:
                tokenizer_files.copy(tokenizer.source, draft / self._folder.name / loading.KEPT_SOURCE)
            (draft / self._record.relative_to(self._run)).write_text(json.dumps(record))

    def _may_write(self) -> bool:
        """A run that has weights is only read, as by `gacc eval`, unless a job is training in it."""
        return not self.has_weights() or (self._run / run_files.LOCK_OWNER).exists()

    def chat_templates(self) -> dict[str, str]:
        return {} if self.day() is None else self._load().chat_templates

    def day(self) -> str | None:
        """The date that the chat template writes. Only a run on conversations has one."""
        record = _read(self._record) or {}
        day: str | None = record.get("day")
        return day

    def labels(self) -> list[str] | None:
        names: list[str] | None = _read(self._run / "labels.json")
        return names

    def save_labels(self, names: list[str]) -> None:
        if names != self.labels() and self._may_write():
            with run_files.adding(self._run) as draft:
                (draft / "labels.json").write_text(json.dumps(names))

    def _changed(self) -> set[str] | None:
        """The settings that differ from the run's record. None if it has no record."""
        record = _read(self._record)
        if record is None:
            return None
        return {key for key, value in self._settings.items() if record.get(key) != value}

    def _load(self) -> Tokenizer:
        return loading.load_saved(self._folder, "run.dir")


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it, or use another run.dir.") from None
