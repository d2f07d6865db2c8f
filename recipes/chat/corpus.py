"""From the `data` keys to conversations as samples."""

import itertools
import json
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.recipes.chat import store
from gacc.recipes.chat.encoding import Chat, Encoder
from gacc.recipes.chat.forms import ChatFields
from gacc.recipes.chat.template import Refused
from gacc.recipes.pretrained.source import Pretrained
from gacc.recipes.settings import Data
from gacc.recipes.text import cache, copies, held_out
from gacc.recipes.text.corpus import Corpus
from gacc.recipes.text.formats import decoding
from gacc.recipes.text.samples import ChainedRanges
from gacc.recipes.text.sources import Source, Split
from gacc.recipes.text.store import Store
from gacc.recipes.text.tokenizer import Tokenizer

MAX_TEMPLATE_BYTES = 1 << 20
_SHOWN = 160
"""The most characters of one stretch, trained or not, in the plan's example."""
_FATES = {"cut": "cut", "dropped": "dropped", "emptied": "dropped, with nothing to learn before the cut"}


class ChatCorpus(Corpus):
    """A run's conversations. Its tokenizer has the template that they are rendered with, and the run keeps both."""

    is_chat = True

    def __init__(self, data: Data, run_dir: Path | None, model: Pretrained) -> None:
        super().__init__(data, "causal", run_dir, model.name)
        self._model = model
        self._has_weights = self._assets is not None and self._assets.has_weights()

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the compiled templates, which cannot be sent to a loader worker and are not needed there."""
        return {name: value for name, value in vars(self).items() if name != "encoder"}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = super().tokenizer
        if self._assets and self._has_weights and (kept := self._assets.chat_templates()):
            tokenizer.set_chat_templates(kept)
        elif self.data.chat_template:
            tokenizer.set_chat_templates({"default": _read(Path(self.data.chat_template))})
        elif "default" not in tokenizer.chat_templates:
            if not isinstance(text := (self._model.settings("chat_template.json") or {}).get("chat_template"), str):
                raise InputError(
                    f"The tokenizer {self._tokenizer_name()} has no chat template. Name a Jinja file in "
                    "data.chat_template, or the tokenizer of an instruction-tuned model in data.tokenizer."
                )
            tokenizer.set_chat_templates({"default": text})
        return tokenizer

    @cached_property
    def encoder(self) -> Encoder:
        named = self.data.chat_template
        name = f"data.chat_template={named}" if named else f"the chat template of {self._tokenizer_name()}"
        return Encoder(self.tokenizer, name, self._today)

    @cached_property
    def _today(self) -> datetime:
        """The day on which the run began, so that a template which writes the date gives a resume the same tokens."""
        kept = self._assets.day() if self._assets and self._has_weights else None
        return datetime.fromisoformat(kept or datetime.now().date().isoformat())

    def conversations(self, split: Split) -> Sequence[Chat] | None:
        """A split's conversations, or None if it has none."""
        chats = self.samples(split)
        if split == "train" and self._assets is not None and not self._has_weights:
            self._assets.save_chat(self.tokenizer, self._today.date().isoformat())
        elif split == "train":
            self._require_kept_template()
        return chats or None

    def _require_kept_template(self) -> None:
        named = self.data.chat_template
        if named and Path(named).exists() and _read(Path(named)) != self.tokenizer.chat_templates["default"]:
            raise InputError(
                f"data.chat_template={named} is not the template that {self._run_dir} was trained with, which is "
                "kept in its tokenizer/. Set the key to null to go on with that, or use another run.dir."
            )

    def end_id(self) -> int | None:
        return self.encoder.end_id

    def prompt(self, text: str) -> list[int]:
        try:
            return self.encoder.prompt(text)
        except Refused as problem:
            raise InputError(f"eval.prompts: {text!r}, as a user's turn: {problem}.") from None

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        return self._text(new)

    def workload(self) -> tuple[int, float] | None:
        """The length of the conversation that the mean token is in, and the share of trained tokens, once read."""
        facts = self._stores["train"].facts if "train" in self._stores else None
        return facts and (facts["squares"] // facts["tokens"], facts["trained"] / facts["tokens"])

    def amount(self, unit: str = " tokens") -> str:
        conversations = f"{len(self.samples('train')):,} conversations, and {self._held_out()}"
        return f"{conversations}; {self._trained(unit)}; {self._overlong('train')}"

    def describe(self) -> dict[str, str]:
        data, end = self.data, self.end_id()
        ending = "a reply ends with no token of its own" if end is None else f"a reply ends with {self._text([end])}"
        return self._contents() | {
            **({"eval overlong": self._overlong("eval")} if data.eval_path else {}),
            "tokenizer": f"{self._tokenizer_name()}, with a vocabulary of {self.tokenizer.size:,}",
            "template": f"{data.chat_template or 'that of the tokenizer'}; {ending}",
            "example": f"the first conversation, with its trained tokens in [[ ]]:\n{self._example()}",
        }

    def _contents(self) -> dict[str, str]:
        return {
            "conversations": f"{len(self.samples('train')):,} from {self.data.path}, and {self._held_out()}",
            **self._files_read(),
            "tokens": f"{self._trained('')} (data.train_on={self.data.train_on})",
            "overlong": self._overlong("train"),
        }

    def _trained(self, unit: str) -> str:
        facts = self._store("train").facts
        return f"{facts['tokens']:,}{unit}, of which {facts['trained'] / facts['tokens']:.1%} are trained"

    def _overlong(self, split: Split) -> str:
        found = self._store(split).facts["overlong"]
        fates = [f"{count:,} {_FATES[fate]} (first: {where})" for fate, (count, where) in found.items()]
        return f"above {self.data.seq_len:,} tokens: {'; '.join(fates) or '0 cut, 0 dropped'}"

    def _example(self) -> str:
        """One line for each stretch of tokens. Line breaks are spelt out, so that it shows which are trained."""
        chat, lines = store.Chats(self._store("train"), ChainedRanges([range(1)]))[0], []
        for is_trained, stretch in itertools.groupby(zip(chat.ids.tolist(), chat.trained, strict=True), lambda x: x[1]):
            text = self._text([id for id, _ in stretch]).replace("\n", "\\n")
            text = text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"
            lines.append(f"[[{text}]]" if is_trained else text)
        return "\n".join(lines if len(lines) <= 9 else [*lines[:6], "...", *lines[-3:]])

    def _text(self, ids: list[int]) -> str:
        return str(self.tokenizer.backend.decode(ids, skip_special_tokens=False))

    def _fields(self) -> ChatFields:
        if self.data.path is None and self.data.mix is None:
            raise InputError("data.path is not set. Name a file of conversations, as in data.path=chats.jsonl.")
        return ChatFields(self.data.text_field, encoding=self.data.encoding)

    def _entry(self, source: Source) -> tuple[str, Callable[[Path], None]]:
        tokenizer, data = self.tokenizer, self.data
        day = str(self._today) if "strftime_now" in json.dumps(tokenizer.chat_templates) else None
        rendering = tokenizer.chat_templates, tokenizer.named_tokens, tokenizer.splits_special, day
        rules = store.RULES, data.train_on, data.overlong, data.seq_len
        name = f"chats/{cache.digest(source.digest, source.name, tokenizer.digest, rendering, rules)}"
        return name, lambda folder: store.prepare(source, self.encoder, data, tokenizer.size, folder)

    def _boundaries(self, store: Store) -> tuple[copies.Places, Sequence[int]]:
        return store.rows[:, 0], ()

    def _choose(self, documents: copies.Documents) -> held_out.Choice:
        return held_out.choose_rows(documents)

    def samples(self, split: Split) -> Sequence[Chat]:
        found = self._store(split)
        return store.Chats(found, self._share(split, found.documents))


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES or not path.is_file():
            raise InputError(f"data.chat_template={path} is no file of at most {MAX_TEMPLATE_BYTES:,} bytes.")
        return "".join(decoding.texts(path, lambda _: None))
    except OSError as error:
        raise InputError(f"data.chat_template={path} cannot be read: {error.strerror}. Name a Jinja file.") from None
