"""From a conversation to one sequence, for a run of an earlier edition."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from gacc.recipes.data.chat import template
from gacc.recipes.data.chat.forms import Conversation
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.released.template import Template
from gacc.recipes.data.chat.released.turns import Span, Turns
from gacc.recipes.data.chat.sequences import TrainOn
from gacc.recipes.data.chat.tokens import Chat, plain_backend
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer


class Rendered(NamedTuple):
    text: str
    learnt: Sequence[Span]
    unlearnt: Sequence[Span] = ()


class ReleasedEncoder:
    VERSION = 2
    """Part of the name of conversations in the cache."""

    def __init__(self, tokenizer: Tokenizer, templates: Mapping[str, template.Template], train_on: TrainOn) -> None:
        self._backend = plain_backend(tokenizer)
        self._train_on = train_on
        added = self._backend.get_added_tokens_decoder()
        self._added = set(added)
        texts = [token.content for token in added.values() if token.content.strip()]
        eos = tokenizer.named_tokens.get("eos_token")
        wrapped = {kind: Template(each) for kind, each in templates.items()}
        self._templates = {kind: (each, Turns(each, texts, eos)) for kind, each in wrapped.items()}

    def stop_ids(self) -> list[int]:
        _, turns = self._templates["default"]
        if turns.end_token is None:
            return []
        id = self._backend.token_to_id(turns.end_token)
        return [] if id is None else [id]

    def render(self, conversation: Conversation) -> list[Rendered]:
        return [self._rendered(conversation, self._train_on)]

    def _rendered(self, conversation: Conversation, train_on: TrainOn) -> Rendered:
        tools = conversation.tools
        has_own_template = tools and "tool_use" in self._templates
        template, turns = self._templates["tool_use" if has_own_template else "default"]
        unlearnt = [index for index, turn in enumerate(conversation.messages) if turn.get("weight") == 0]
        unweighted = [_without_weight(turn) for turn in conversation.messages]
        messages, text = template.prepared(unweighted, tools)
        if train_on == "all":
            return Rendered(text, [(0, len(text))], turns.spans(messages, tools, text, unlearnt))
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        candidates = replies[-1:] if train_on == "last" else replies
        chosen = [index for index in candidates if index not in unlearnt and index >= conversation.prompt_turns]
        if not chosen:
            which = "its last assistant turn has" if train_on == "last" else "each of its assistant turns has"
            why = f"{which} weight 0 or is part of the prompt" if replies else "it has no assistant turn"
            raise Refused(f"there is nothing to learn, since {why}")
        return Rendered(text, turns.spans(messages, tools, text, chosen))

    def encode(self, conversations: Sequence[Sequence[Rendered]]) -> list[list[Chat]]:
        """Tokenises each whole, as `apply_chat_template` does. A token that is partly in a learnt span is learnt."""
        sequences = [each[0] for each in conversations]
        encodings = self._backend.encode_batch([each.text for each in sequences], add_special_tokens=False)
        return [[self._chat(encoding, each)] for encoding, each in zip(encodings, sequences, strict=True)]

    def _chat(self, encoding: tokenizers.Encoding, rendered: Rendered) -> Chat:
        ids = np.array(encoding.ids, np.uint32)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), np.bool_)
        for spans, value in (rendered.learnt, True), (rendered.unlearnt, False):
            for start, end in spans:
                if start >= end:
                    continue
                first = int(np.searchsorted(ends, start, "right"))
                if first < len(ids) and starts[first] < start and ids[first] in self._added:
                    first += 1  # A header's last token has taken in the spaces after it.
                trained[first : np.searchsorted(starts, end)] = value
        trained[:1] = False  # Nothing predicts it.
        return Chat(ids, trained)

    def prompt(self, turns: Sequence[Message]) -> list[int]:
        """The ids of some turns and of the header of the reply."""
        template, _ = self._templates["default"]
        rendered = template.render(list(turns), as_prompt=True)
        return list(self._backend.encode(rendered, add_special_tokens=False).ids)


def _without_weight(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key != "weight"}
