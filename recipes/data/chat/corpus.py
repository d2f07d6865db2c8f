"""From the `data` keys to conversations as samples."""

import json
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.chat import choice, store, summary
from gacc.recipes.data.chat.encoding import Encoder
from gacc.recipes.data.chat.forms import ChatFields
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.released.encoding import ReleasedEncoder
from gacc.recipes.data.chat.released.fields import ReleasedFields
from gacc.recipes.data.chat.serving import RESERVED
from gacc.recipes.data.chat.store import Sample
from gacc.recipes.data.chat.template import Template
from gacc.recipes.data.formats.rows import folded
from gacc.recipes.data.holdout import copies
from gacc.recipes.data.holdout import selection as held_out
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.text.corpus import Corpus
from gacc.recipes.data.text.samples import ChainedRanges
from gacc.recipes.data.tokenised.store import Store
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.hub import hub
from gacc.recipes.hub.source import GENERATION, Pretrained
from gacc.recipes.settings import Data, sections


class ChatCorpus(Corpus):
    """A run's conversations. Its tokenizer has the template that they are rendered with, and the run keeps both."""

    is_chat = True

    def __init__(self, data: Data, run_dir: Path | None, model: Pretrained) -> None:
        super().__init__(data, "causal", run_dir, model.name)
        self._model = model
        self._has_weights = self._assets is not None and self._assets.has_weights()
        ignores = any(section.ignore_fields for section in sections(data).values())
        if not self._edition.trains_as_served and (data.template_args or ignores):
            raise InputError(
                f"{run_dir} goes on by the rules that it began with, which have neither data.template_args nor "
                "data.ignore_fields. Leave them out, or start a new run from it with checkpoint.init_from."
            )

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the compiled templates, which cannot be sent to a loader worker and are not needed there."""
        return {name: value for name, value in vars(self).items() if name != "encoder"}

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"chat_template": self.data.chat_template}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = super().tokenizer
        if self._assets and self._has_weights and (kept := self._assets.chat_templates()):
            tokenizer.set_chat_templates(kept)
        elif self.data.chat_template:
            named = choice.chosen(self.data.chat_template, tokenizer, self._run_dir)
            tokenizer = tokenizer.with_added(named.marks)
            tokenizer.set_chat_templates(named.templates)
        elif "default" not in tokenizer.chat_templates:
            if not isinstance(text := (self._model.settings("chat_template.json") or {}).get("chat_template"), str):
                raise InputError(
                    f"The tokenizer {self._tokenizer_name()} has no chat template. Set data.chat_template to chatml, "
                    "an instruction-tuned model's name or a Jinja file."
                )
            tokenizer.set_chat_templates({"default": text})
        return tokenizer

    def new_ids(self) -> set[int]:
        given = self._given_tokenizer
        return set(range(given.size, self.tokenizer.size)) if given else set()

    @cached_property
    def encoder(self) -> store.Encodes:
        named = self.data.chat_template
        name = f"data.chat_template={named}" if named else f"the chat template of {self._tokenizer_name()}"
        templates = {
            kind: Template(source, name, self.tokenizer.named_tokens, self._today)
            for kind, source in self.tokenizer.chat_templates.items()
            if kind in ("default", "tool_use")
        }
        if not self._edition.trains_as_served:
            return ReleasedEncoder(self.tokenizer, templates, self.data.train_on)
        for variable in (name for name, value in self.data.template_args.items() if value is not None):
            if variable in RESERVED:
                raise InputError(f"data.template_args.{variable} cannot be set, since each row gives it. Leave it out.")
            if not any(variable in template.variables for template in templates.values()):
                valid = ", ".join(sorted(templates["default"].inputs - set(RESERVED))) or "none"
                raise InputError(f"data.template_args.{variable} is set, and {name} never reads it. Valid: {valid}.")
        return Encoder(self.tokenizer, templates, self.data, self._model_stops)

    @cached_property
    def _model_stops(self) -> list[int]:
        """The ids at which `model.pretrained` stops generating. They mean nothing under another tokenizer."""
        if self.data.tokenizer is not None:
            return []
        config = self._model.config
        for settings in self._model.settings(GENERATION), config.get("text_config"), config:
            if (ids := (settings or {}).get("eos_token_id")) is not None:
                listed = ids if isinstance(ids, list) else [ids]
                return [id for id in listed if isinstance(id, int) and 0 <= id < self.tokenizer.size]
        return []

    @cached_property
    def _today(self) -> datetime:
        """The day on which the run began, so that a template which writes the date gives a resume the same tokens."""
        kept = self._assets.day() if self._assets and self._has_weights else None
        return datetime.fromisoformat(kept or datetime.now().date().isoformat())

    def dataset(self, split: Split) -> Sequence[Sample] | None:
        """A split's conversations, or None if it has none."""
        chats = self.samples(split)
        if split == "train" and self._assets is not None and not self._has_weights:
            self._assets.save_chat(self.tokenizer, self._today.date().isoformat())
        elif split == "train":
            self._require_kept_template()
        return chats or None

    def _require_kept_template(self) -> None:
        """A file may have been edited since the run began. What the run began with need not be there any more."""
        named = self.data.chat_template
        if not named or self._assets is None:
            return
        began_with = (self._assets.trained_with() or {}).get("chat_template", named)
        if named == began_with and not hub.local(named, choice.KEY, self._run_dir).is_file():
            return
        templates = choice.chosen(named, self.tokenizer, self._run_dir).templates
        if templates["default"] != self.tokenizer.chat_templates["default"]:
            raise InputError(
                f"data.chat_template={named} is not the template that {self._run_dir} was trained with, which is "
                "kept in its tokenizer/. Set the key to null to go on with that, or use another run.dir."
            )

    def stop_ids(self) -> list[int]:
        return self.encoder.stop_ids()

    def prompt(self, text: str) -> list[int]:
        try:
            return self.encoder.prompt(text)
        except Refused as problem:
            raise InputError(f"eval.prompts: {text!r}, as a user's turn: {problem}") from None

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        return self._text(new)

    def workload(self) -> tuple[int, float] | None:
        """The length of the sequence that the mean token is in, and the share of trained tokens, once read."""
        facts = self._stores["train"].facts if "train" in self._stores else None
        return facts and (facts["squares"] // facts["tokens"], facts["trained"] / facts["tokens"])

    def amount(self, unit: str = " tokens") -> str:
        conversations = f"{len(self.samples('train')):,} conversations, and {self._held_out()}"
        noted = summary.noted(self._store("train").facts).values()
        return "; ".join([conversations, self._trained(unit), self._overlong("train"), *noted])

    def describe(self) -> dict[str, str]:
        lines = self._contents()
        if self.data.eval_path:
            lines["eval overlong"] = self._overlong("eval")
            lines |= {f"eval {name}": line for name, line in summary.noted(self._store("eval").facts).items()}
        added = [self._text([id]) for id in sorted(self.new_ids())]
        lines["tokenizer"] = f"{self._tokenizer_name()}, with a vocabulary of {self.tokenizer.size:,}"
        if added:
            lines["tokenizer"] += f", to which the template adds {' '.join(added)}"
        ends = " or ".join(self._text([id]) for id in self.stop_ids()) or "no token of its own"
        lines["template"] = f"{self.data.chat_template or 'that of the tokenizer'}; a reply ends with {ends}"
        if self.data.template_args:
            lines["template"] += f"; a server needs the same variables, {json.dumps(self.data.template_args)}"
        lines["example"] = f"the first conversation, with its trained tokens in [[ ]]:\n{self._example()}"
        return lines

    def _contents(self) -> dict[str, str]:
        rules = "" if self._edition.trains_as_served else ", by the rules of the gacc that began this run"
        noted = summary.noted(self._store("train").facts)
        return {
            "conversations": f"{len(self.samples('train')):,} from {self.data.path}, and {self._held_out()}{rules}",
            **self._files_read(),
            **noted,
            "tokens": f"{self._trained('')} (data.train_on={self.data.train_on})",
            "overlong": self._overlong("train"),
        }

    def _trained(self, unit: str) -> str:
        facts = self._store("train").facts
        return f"{facts['tokens']:,}{unit}, of which {facts['trained'] / facts['tokens']:.1%} are trained"

    def _overlong(self, split: Split) -> str:
        return summary.overlong(self._store(split).facts, self.data.seq_len)

    def _example(self) -> str:
        return summary.example(store.Chats(self._store("train"), ChainedRanges([range(1)]))[0], self._text)

    def _text(self, ids: list[int]) -> str:
        return str(self.tokenizer.backend.decode(ids, skip_special_tokens=False))

    def _fields(self) -> ChatFields:
        if self.data.path is None and self.data.mix is None:
            raise InputError("data.path is not set. Name a file of conversations, as in data.path=chats.jsonl.")
        kind = ChatFields if self._edition.trains_as_served else ReleasedFields
        ignored = tuple(map(folded, self.data.ignore_fields))
        return kind(self.data.text_field, encoding=self.data.encoding, ignored=ignored)

    def _entry(self, source: Source) -> tuple[str, Callable[[Path], None]]:
        tokenizer = self.tokenizer
        data = self.data
        day = str(self._today) if "strftime_now" in json.dumps(tokenizer.chat_templates) else None
        rendering = tokenizer.chat_templates, tokenizer.named_tokens, tokenizer.splits_special, day, data.template_args
        rules = store.RULES, self._edition.trains_as_served, data.train_on, data.overlong, data.seq_len
        name = (
            f"chats/{cache.digest(source.digest, source.name, tokenizer.digest, rendering, self._model_stops, rules)}"
        )
        return name, lambda folder: store.prepare(source, self.encoder, data, tokenizer.size, folder)

    def _boundaries(self, store: Store) -> tuple[copies.Places, Sequence[int]]:
        return store.rows[:, 0], ()

    def _choose(self, documents: copies.Documents) -> held_out.Choice:
        return held_out.choose_rows(documents)

    def samples(self, split: Split) -> Sequence[Sample]:
        found = self._store(split)
        return store.Chats(found, self._share(split, found.documents))
