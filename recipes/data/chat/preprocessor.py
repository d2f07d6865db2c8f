"""What all the conversations of a run share: a tokenizer with its chat template, and the encoder that applies both."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.recipes.data.chat import choice, inherited
from gacc.recipes.data.chat.encoding import Encoder
from gacc.recipes.data.chat.forms import ChatFields
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.released.encoding import ReleasedEncoder
from gacc.recipes.data.chat.released.fields import ReleasedFields
from gacc.recipes.data.chat.serving import RESERVED
from gacc.recipes.data.chat.store import Encodes
from gacc.recipes.data.chat.template import Template
from gacc.recipes.data.preprocessor import Preprocessor
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.hub import hub
from gacc.recipes.hub.source import GENERATION, Pretrained
from gacc.recipes.settings import Data, sections


class ChatPreprocessor(Preprocessor):
    """The run keeps the template with its tokenizer. Once it has weights, it goes on with that template."""

    def __init__(
        self,
        data: Data,
        run_dir: Path | None,
        model: Pretrained,
        rows: type[ChatFields] = ChatFields,
        init_run: Path | None = None,
    ) -> None:
        """`rows` says what a row holds. `init_run` is the run folder of `checkpoint.init_from`."""
        super().__init__(data, "causal", run_dir, model.tokenizer_name, {"chat_template": data.chat_template})
        self._model = model
        self._rows = rows
        self._trained_assets = None
        """The run's assets, if it had weights at the start."""
        if self.assets is not None and self.assets.has_weights():
            self._trained_assets = self.assets
        self._inherited = None
        """The run whose template this one takes."""
        if self._trained_assets is None and not data.chat_template and init_run is not None:
            self._inherited = inherited.template_run(init_run)
            inherited.warn_of_dropped_variables(data, init_run)
        if rows is not ChatFields and not self.edition.trains_as_served:
            raise InputError(
                f"{run_dir} goes on by the rules that it began with, which have no preferences. "
                "Start a new run from it with checkpoint.init_from."
            )
        ignores_fields = any(section.ignore_fields for section in sections(data).values())
        if not self.edition.trains_as_served and (data.template_args or ignores_fields):
            raise InputError(
                f"{run_dir} goes on by the rules that it began with, which have neither data.template_args nor "
                "data.ignore_fields. Leave them out, or start a new run from it with checkpoint.init_from."
            )

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the compiled templates, which cannot be sent to a loader worker and are not needed there."""
        return {name: value for name, value in vars(self).items() if name != "encoder"}

    def _fields_of(self, data: Data) -> ChatFields:
        if data.path is None and data.mix is None:
            raise InputError(f"data.path is not set. Name a file of {self._rows.example}.")
        kind = self._rows if self.edition.trains_as_served else ReleasedFields
        return kind.from_keys(data)

    def _load_tokenizer(self) -> Tokenizer:
        tokenizer = super()._load_tokenizer()
        kept = {} if self._trained_assets is None else self._trained_assets.chat_templates()
        if kept:
            tokenizer.set_chat_templates(kept)
        elif name := self.data.chat_template or self._inherited or self._adapter_template():
            named = choice.chosen(name, tokenizer, self.run_dir)
            tokenizer = tokenizer.with_added(named.tokens)
            tokenizer.set_chat_templates(named.templates)
        elif "default" not in tokenizer.chat_templates:
            tokenizer.set_chat_templates({"default": self._processor_template()})
        return tokenizer

    def _adapter_template(self) -> str | None:
        """The template of an adapter that has one, and no tokenizer to come with."""
        adapter = self._model.adapter
        if adapter is None or adapter.tokenizer is not None or adapter.template is None:
            return None
        return str(adapter.template)

    def _processor_template(self) -> str:
        """The template that a vision model keeps with its processor."""
        settings = self._model.settings("chat_template.json") or {}
        template = settings.get("chat_template")
        if not isinstance(template, str):
            raise InputError(
                f"The tokenizer {self.tokenizer_name} has no chat template. Set data.chat_template to chatml, "
                "an instruction-tuned model's name or a Jinja file."
            )
        return template

    @cached_property
    def encoder(self) -> Encodes:
        named = self.data.chat_template
        owner = self._inherited or self.tokenizer_name
        name = f"data.chat_template={named}" if named else f"the chat template of {owner}"
        templates = {
            kind: Template(source, name, self.tokenizer.named_tokens, self._today)
            for kind, source in self.tokenizer.chat_templates.items()
            if kind in ("default", "tool_use")
        }
        if not self.edition.trains_as_served:
            return ReleasedEncoder(self.tokenizer, templates, self.data.train_on)
        for variable, value in self.data.template_args.items():
            if value is not None:
                _check_variable(variable, templates)
        return Encoder(self.tokenizer, templates, self.data, self._model_stops)

    def cache_key(self) -> list[object]:
        """All that the encoder's output depends on, for a digest."""
        tokenizer = self.tokenizer
        data = self.data
        day = str(self._today) if "strftime_now" in json.dumps(tokenizer.chat_templates) else None
        rendering = tokenizer.chat_templates, tokenizer.named_tokens, tokenizer.splits_special, day, data.template_args
        as_served = self.edition.trains_as_served
        version = Encoder.VERSION if as_served else ReleasedEncoder.VERSION
        rules = version, as_served, data.train_on, data.overlong, data.seq_len
        return [tokenizer.digest, rendering, self._model_stops, rules]

    @cached_property
    def _model_stops(self) -> list[int]:
        """The ids at which `model.pretrained` stops generating. They mean nothing under another tokenizer."""
        if self.data.tokenizer is not None:
            return []
        config = self._model.config
        for settings in self._model.settings(GENERATION), config.get("text_config"), config:
            ids = (settings or {}).get("eos_token_id")
            if ids is not None:
                listed = ids if isinstance(ids, list) else [ids]
                return [id for id in listed if isinstance(id, int) and 0 <= id < self.tokenizer.size]
        return []

    @cached_property
    def _today(self) -> datetime:
        """The day on which the run began, so that a template which writes the date gives a resume the same tokens."""
        kept = None if self._trained_assets is None else self._trained_assets.day()
        return datetime.fromisoformat(kept or datetime.now().date().isoformat())

    def save(self) -> None:
        if self._trained_assets is not None:
            self._require_kept_template(self._trained_assets.trained_with() or {})
        elif self.assets is not None:
            self.assets.save_chat(self.tokenizer, self._today.date().isoformat())

    def _require_kept_template(self, trained_with: dict[str, object]) -> None:
        """A file may have been edited since the run began. What the run began with need not be there any more."""
        named = self.data.chat_template
        if not named:
            return
        is_same_name = named == trained_with.get("chat_template", named)
        if is_same_name and not hub.local(named, choice.KEY, self.run_dir).is_file():
            return
        templates = choice.chosen(named, self.tokenizer, self.run_dir).templates
        if templates["default"] != self.tokenizer.chat_templates["default"]:
            raise InputError(
                f"data.chat_template={named} is not the template that {self.run_dir} was trained with, which is "
                "kept in its tokenizer/. Set the key to null to go on with that, or use another run.dir."
            )

    def templates_in_use(self) -> dict[str, str]:
        return self.tokenizer.chat_templates

    def stop_ids(self) -> list[int]:
        return self.encoder.stop_ids()

    def new_ids(self) -> set[int]:
        given = self._given_tokenizer
        return set() if given is None else set(range(given.size, self.tokenizer.size))

    def prompt(self, text: str) -> list[int]:
        try:
            return self.encoder.prompt([{"role": "user", "content": text}])
        except Refused as problem:
            raise InputError(f"eval.prompts: {text!r}, as a user's turn: {problem}") from None

    def conversation(self, turns: Sequence[Message]) -> list[int]:
        """The ids that the next reply follows."""
        turns = [_without_channels(turn) for turn in turns]
        try:
            ids = self.encoder.prompt(turns)
            if turns[0]["role"] == "system" and not self._writes_system(turns):
                raise Refused("its template leaves out a system message")
        except Refused as refusal:
            raise InputError(f"This run's model cannot take the conversation: {refusal.problem}.") from None
        return ids

    def _writes_system(self, turns: Sequence[Message]) -> bool:
        first, second = (self.encoder.prompt([turns[0] | {"content": text}, turns[-1]]) for text in ("a", "b c"))
        return first != second

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        return self.decode(new)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.backend.decode(ids, skip_special_tokens=False))

    def describe(self) -> dict[str, str]:
        lines = super().describe()
        if added := [self.decode([id]) for id in sorted(self.new_ids())]:
            lines["tokenizer"] += f", to which the template adds {' '.join(added)}"
        ends = " or ".join(self.decode([id]) for id in self.stop_ids()) or "no token of its own"
        owner = "the tokenizer" if self._inherited is None else "checkpoint.init_from"
        name = self.data.chat_template or f"that of {owner}"
        lines["template"] = f"{name}; a reply ends with {ends}"
        if self.data.template_args:
            lines["template"] += f"; its variables are {json.dumps(self.data.template_args)}"
        return lines


def _without_channels(turn: Message) -> Message:
    """Cuts an earlier reply of gpt-oss down to its last message. Its template refuses the channels' marks."""
    if turn["role"] != "assistant":
        return turn
    return turn | {"content": turn["content"].rpartition("<|message|>")[2]}


def _check_variable(variable: str, templates: dict[str, Template]) -> None:
    """Refuses a key of `data.template_args` that cannot take effect."""
    if variable in RESERVED:
        raise InputError(f"data.template_args.{variable} cannot be set, since each row gives it. Leave it out.")
    if not any(variable in template.variables for template in templates.values()):
        default = templates["default"]
        valid = ", ".join(sorted(default.inputs - set(RESERVED))) or "none"
        raise InputError(f"data.template_args.{variable} is set, and {default.name} never reads it. Valid: {valid}.")
