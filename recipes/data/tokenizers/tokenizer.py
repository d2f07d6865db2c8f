"""A tokenizer: its special ids, its encoding, and its files."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from gacc.launcher.io.files import write_atomically
from gacc.recipes.data import cache
from gacc.recipes.data.tokenizers import backends, tokenizer_options
from gacc.recipes.data.tokenizers.tokenizer_files import template_path, templates_by_name

# Corpora are tokenised on threads that end with the work. The library's own pool lives on, and hangs forks.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

Ids = NDArray[np.integer[Any]]

GENERIC_CLASS = "PreTrainedTokenizerFast"
"""The class that takes `tokenizer.json` as it stands, under the name that `transformers` 4 and 5 both know."""

# Where the files do not say which token has a role, its usual spellings do.
_USUAL_SPELLINGS = {
    "mask_token": ("[MASK]", "<mask>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
}


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        config: Mapping[str, Any] | None = None,
        templates: Mapping[str, str] | None = None,
        source: Path | None = None,
    ) -> None:
        """Wraps `backend`, and turns off its truncation and padding.

        `config` is the content of `tokenizer_config.json`, and `templates` the chat templates by their files.
        `source` is a folder with the files that it was read from, which an export starts with.
        """
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.source = source
        self._config = {"tokenizer_class": GENERIC_CLASS, **(config or {})}
        self._templates = dict(templates or {})
        self.splits_special = bool(self._config.get("split_special_tokens"))
        self._special = {id for id, token in backend.get_added_tokens_decoder().items() if token.special}
        ids = {role: self._find(role) for role in _USUAL_SPELLINGS}
        self._special |= {id for id in ids.values() if id is not None}
        self.mask_id = ids["mask_token"]
        self.cls_id = ids["cls_token"]
        self.sep_id = ids["sep_token"]
        self.eos_id = ids["eos_token"]
        self.pad_id = ids["pad_token"]
        self.unk_id = ids["unk_token"]
        self._roles = {role: backend.id_to_token(id) for role, id in ids.items() if id is not None}
        self.size: int = max(backend.get_vocab().values(), default=-1) + 1
        self.is_bytes = backends.is_bytes(backend)

    def _find(self, role: str) -> int | None:
        """The id of the token that has a role, such as `eos_token`."""
        named = _text_of(self._config.get(role))
        if named:
            named_id: int | None = self.backend.token_to_id(named)
            return named_id
        for spelling in _USUAL_SPELLINGS[role]:
            id: int | None = self.backend.token_to_id(spelling)
            # In a vocabulary that marks its special tokens, an unmarked `<s>` is only text.
            if id is not None and (id in self._special or not self._special):
                return id
        return None

    @cached_property
    def ordinary_ids(self) -> NDArray[np.int64]:
        """The ids that stand for text."""
        return np.array(sorted(set(self.backend.get_vocab().values()) - self._special), np.int64)

    @cached_property
    def digest(self) -> str:
        return cache.digest(json.loads(self.backend.to_str()), self._roles)

    @cached_property
    def vocabulary_digest(self) -> str:
        """A digest of what each id stands for. Unlike `digest`, no version of the library or the cache changes it."""
        return hashlib.sha256(json.dumps(sorted(self.backend.get_vocab().items())).encode()).hexdigest()[:32]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer itself puts before and after a text."""
        return tokenizer_options.frame(self.backend)

    @cached_property
    def document_frame(self) -> tuple[list[int], list[int]]:
        """The ids that open and close a document of a causal model."""
        before, after = self.frame
        if not after and self.eos_id is not None:
            after = [self.eos_id]
        return before, after

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens that have a name, such as `bos_token`, by which a chat template may write them."""
        extra = self._config.get("extra_special_tokens")
        if not isinstance(extra, dict):  # A list gives its tokens no names.
            extra = {}
        settings = extra | self._config | self._roles
        texts = {key: _text_of(value) for key, value in settings.items() if key.endswith("_token")}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    @property
    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name, of which the usual one is `default`."""
        return templates_by_name(self._templates, self._config.get("chat_template"))

    def set_chat_templates(self, templates: Mapping[str, str]) -> None:
        self._config.pop("chat_template", None)
        self._templates = {template_path(name): text for name, text in templates.items()}

    def with_added(self, tokens: Sequence[tokenizers.AddedToken]) -> "Tokenizer":
        """A copy with those of `tokens` that are not yet added tokens, or this tokenizer if all are.

        A token that the vocabulary has keeps its id. The others get the next ids, in order.
        """
        known = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        lacking = [token for token in tokens if token.content not in known]
        if not lacking:
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_tokens(lacking)
        return Tokenizer(backend, self._config | self._roles, self._templates, self.source)

    def has_only_added_tokens_from(self, id: int) -> bool:
        """Whether every id from `id` on is an added token's."""
        return set(range(id, self.size)) <= self.backend.get_added_tokens_decoder().keys()

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space of its own before a text, even one that starts with a space."""
        two_words, word, spaced_word = (ids.tolist() for ids in self.encode(["a a", "a", " a"]))
        return bool(two_words != word + spaced_word and two_words == word + word)

    def encode(self, texts: list[str], literal: bool = False) -> list[Ids]:
        """The ids of each text, with no tokens added. With `literal`, a typed `[MASK]` or the like is only text."""
        if self.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        if self.backend.encode_special_tokens != literal:
            self.backend.encode_special_tokens = literal
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    @property
    def added_tokens(self) -> dict[str, dict[str, Any]]:
        """The added tokens by their ids, as `added_tokens_decoder` in the settings lists them."""
        by_id = {}
        for token in json.loads(self.backend.to_str())["added_tokens"]:
            id = token.pop("id")
            by_id[str(id)] = token
        return by_id

    def save(self, folder: Path) -> None:
        """Writes files that `transformers.AutoTokenizer` loads."""
        # With the list of added tokens, `transformers` reads none of the older files that may lie in the folder.
        config = self._config | self._roles | {"added_tokens_decoder": self.added_tokens}
        write_atomically(Path(folder, "tokenizer.json"), self.backend.to_str())
        write_atomically(Path(folder, "tokenizer_config.json"), json.dumps(config, indent=2))
        for name, template in self._templates.items():
            write_atomically(Path(folder, name), template)


def _text_of(setting: Any) -> Any:
    """The settings give a token as its text, or as an object that also has its flags."""
    return setting.get("content") if isinstance(setting, dict) else setting
