"""What all the sources of a run share: the `data` keys, the tokenizer, the run's assets and its edition."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.edition import CURRENT
from gacc.recipes.data.formats.rows import Fields
from gacc.recipes.data.run_assets import RunAssets
from gacc.recipes.data.sources.inputs import Inputs
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.data.tokenised.rules import Rules, Style, rules_for
from gacc.recipes.data.tokenizers import backends, loading, training
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.settings import Data

log = logging.getLogger(__name__)


class Preprocessor:
    """How a run turns text into ids. It loads or trains the tokenizer only when that is first asked for."""

    def __init__(
        self,
        data: Data,
        style: Style,
        run_dir: Path | None = None,
        pretrained: str | None = None,
        task_settings: Mapping[str, Any] | None = None,
    ) -> None:
        """The run records `task_settings` beside the keys that its tokenizer is made from."""
        self.data = data
        self.style = style
        self.pretrained = pretrained
        self.run_dir = None if run_dir is None else Path(run_dir)
        self.assets = None
        self.edition = CURRENT
        if self.run_dir is not None:
            self.assets = RunAssets(self.run_dir, {**self._tokenizer_settings(), **(task_settings or {})})
            self.edition = self.assets.edition()
        self.inputs = Inputs(data, self._fields_of, self.edition)
        self._tokenizer: Tokenizer | None = None

    def _tokenizer_settings(self) -> dict[str, Any]:
        settings = {"pretrained": self.pretrained, **self.data.model_dump(include={"tokenizer", "vocab_size", "path"})}
        if self.data.mix is not None:
            settings["path"] = {name: source.path for name, source in self.data.mix.items() if source.weight}
        return settings

    def _fields_of(self, data: Data) -> Fields:
        """What to take from the rows of a section with the keys `data`."""
        if self.style == "labelled":
            return Fields(data.text_field, data.label_field, data.pair_field, data.encoding)
        return Fields(data.text_field, encoding=data.encoding)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            self._tokenizer = self._load_tokenizer()
        return self._tokenizer

    @property
    def tokenizer_name(self) -> str:
        """What messages call the tokenizer."""
        if named := self.data.tokenizer or self.pretrained:
            return named
        return "trained BPE" if self.style == "causal" else "trained WordPiece"

    def _load_tokenizer(self) -> Tokenizer:
        tokenizer = self._given_tokenizer or self._trained_tokenizer()
        if self.assets is not None:
            tokenizer = self.assets.kept_for(tokenizer)
        needed = {"mask": tokenizer.mask_id, "[CLS]": tokenizer.cls_id, "[SEP]": tokenizer.sep_id}
        missing = [name for name, id in needed.items() if id is None]
        if self.style == "masked" and missing:
            raise InputError(
                f"The tokenizer {self.tokenizer_name} has no {missing[0]} token, which a masked LM needs. "
                "Set data.tokenizer to an encoder's, such as google-bert/bert-base-uncased, or to bytes."
            )
        return tokenizer

    @cached_property
    def _given_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the run keeps or that a key names. None if one must be trained."""
        saved = None if self.assets is None else self.assets.tokenizer()
        return self.named_tokenizer() if saved is None else saved

    def named_tokenizer(self) -> Tokenizer | None:
        if self.data.tokenizer == "bytes":
            return Tokenizer(backends.plain_bytes(special=self.style != "causal"))
        if self.data.tokenizer is not None:
            return loading.load(self.data.tokenizer, "data.tokenizer", self.run_dir)
        if self.pretrained is not None:
            return loading.load(self.pretrained, "model.pretrained", self.run_dir)
        return None

    def _trained_tokenizer(self) -> Tokenizer:
        source = self.inputs.training_text()
        causal = self.style == "causal"
        size = self.data.vocab_size

        def build(folder: Path) -> None:
            training.train(source, causal, size).save(folder)

        name = f"tokenizers/{cache.digest(source.digest, causal, size)}"
        folder = cache.entry(cache.folder(self.data.cache_dir), name, build)
        return loading.load_saved(folder, "data.cache_dir")

    def vocab_size_hint(self) -> int:
        known = self._tokenizer or self._given_tokenizer
        if known is not None:
            return known.size
        return self.data.vocab_size or training.LARGEST

    @cached_property
    def rules(self) -> Rules:
        is_made_here = self.data.tokenizer is None and self.pretrained is None
        return rules_for(self.tokenizer, self.style, is_made_here, self.edition)

    def save(self) -> None:
        """Keeps in the run folder what the training samples were made with."""
        if self.assets is not None:
            self.assets.save_tokenizer(self.tokenizer)

    def templates_in_use(self) -> dict[str, str]:
        return {}

    def stop_ids(self) -> list[int]:
        _, closing = self.tokenizer.document_frame
        return closing[-1:]

    def new_ids(self) -> set[int]:
        return set()

    def prompt(self, text: str) -> list[int]:
        opening = list(self.rules.opening)
        ids: list[int] = self.tokenizer.encode([text], self.rules.literal)[0].tolist()
        if ids[: len(opening)] != opening:
            ids = opening + ids
        if not ids:
            raise InputError(f"eval.prompts: {text!r} has no tokens. Write some text.")
        return ids

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        # Decoded alone, the new text could lose its first space.
        before, whole, alone = self.tokenizer.backend.decode_batch([prompt, prompt + new, new], False)
        return str(whole[len(before) :] if whole.startswith(before) else alone)

    def document_marks(self) -> tuple[int | None, int | None]:
        rules = self.rules
        if not rules.opening and not rules.separator:
            raise InputError(
                f"data.mask_documents needs a token that ends a document, and the tokenizer {self.tokenizer_name} "
                "has none. Name another in data.tokenizer, or set that to null to train one."
            )
        opening = rules.opening[0] if rules.opening else None
        closing = rules.separator[-1] if rules.separator else None
        return opening, closing

    def require_document_marks(self, files: TokenFiles) -> None:
        """Refuses to train with `data.mask_documents` on token files whose documents cannot be told apart."""
        if self.edition.needs_document_marks and not self._has_document_marks(files):
            raise InputError(
                f"{files.name} shows no {self._spelt_document_marks()}, so data.mask_documents cannot keep its "
                "documents apart. End each with that token, as Megatron's --append-eod does, or set "
                "data.mask_documents=false."
            )

    def _has_document_marks(self, files: TokenFiles) -> bool:
        return any(files.counts[id : id + 1].any() for id in self.document_marks() if id is not None)

    def _spelt_document_marks(self) -> str:
        ids = {id for id in self.document_marks() if id is not None}
        return " or ".join(str(self.tokenizer.backend.id_to_token(id)) for id in sorted(ids))

    def describe(self) -> dict[str, str]:
        lines = {"tokenizer": f"{self.tokenizer_name}, with a vocabulary of {self.tokenizer.size:,}"}
        if self.data.mask_documents:
            marks = self._spelt_document_marks()
            for files in self.inputs.token_files():
                if not self._has_document_marks(files):
                    log.warning("%s shows no %s, so data.mask_documents takes it for one document.", files.name, marks)
            lines["documents"] = f"a token attends only within its own, which {marks} marks"
        return lines
