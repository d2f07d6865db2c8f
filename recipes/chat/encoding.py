"""From a conversation to its ids, and which of them are learnt."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from gacc.recipes.chat.forms import Conversation
from gacc.recipes.chat.template import Refused, Template
from gacc.recipes.chat.turns import Span, Turns
from gacc.recipes.text.tokenizer import Ids, Tokenizer

TrainOn = Literal["assistant", "last", "all"]


class Chat(NamedTuple):
    """One sample: a conversation's ids, and for each whether the model learns to predict it."""

    ids: Ids
    trained: NDArray[np.bool_]


class Rendered(NamedTuple):
    text: str
    learnt: Sequence[Span]
    unlearnt: Sequence[Span] = ()


class Encoder:
    def __init__(self, tokenizer: Tokenizer, name: str, today: datetime) -> None:
        """Takes a tokenizer with a chat template, and what messages call that."""
        # A copy with no post-processor, which may trim the offsets. The template writes the first token itself.
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self._backend.post_processor = None
        self._backend.encode_special_tokens = tokenizer.splits_special
        added = self._backend.get_added_tokens_decoder()
        self._added, texts = set(added), [token.content for token in added.values() if token.content.strip()]
        eos = tokenizer.named_tokens.get("eos_token")
        self._templates = {
            kind: (template := Template(text, name, tokenizer.named_tokens, today), Turns(template, texts, eos))
            for kind, text in tokenizer.chat_templates.items()
            if kind in ("default", "tool_use")
        }
        end = self._templates["default"][1].end_token
        self.end_id: int | None = None if end is None else self._backend.token_to_id(end)
        """The id that ends a reply, if one does."""

    def render(self, conversation: Conversation, train_on: TrainOn) -> Rendered:
        tools = conversation.tools
        template, turns = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        messages, text = template.prepared(conversation.messages, tools)
        if train_on == "all":
            return Rendered(text, [(0, len(text))], turns.spans(messages, tools, text, sorted(conversation.unlearnt)))
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        chosen = [
            index
            for index in replies[-1 if train_on == "last" else 0 :]
            if index not in conversation.unlearnt and index >= conversation.prompt_turns
        ]
        if not chosen:
            which = "its last assistant turn has" if train_on == "last" else "each of its assistant turns has"
            why = f"{which} weight 0 or is part of the prompt" if replies else "it has no assistant turn"
            raise Refused(f"there is nothing to learn, since {why}")
        return Rendered(text, turns.spans(messages, tools, text, chosen))

    def encode(self, conversations: Sequence[Rendered]) -> list[Chat]:
        """Tokenises each whole, as `apply_chat_template` does. A token that is partly in a learnt span is learnt."""
        encodings = self._backend.encode_batch([each.text for each in conversations], add_special_tokens=False)
        return [self._chat(encoding, each) for encoding, each in zip(encodings, conversations, strict=True)]

    def _chat(self, encoding: tokenizers.Encoding, rendered: Rendered) -> Chat:
        ids, (starts, ends) = np.array(encoding.ids, np.uint32), np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), np.bool_)
        for spans, value in (rendered.learnt, True), (rendered.unlearnt, False):
            for start, end in (span for span in spans if span[0] < span[1]):
                first = int(np.searchsorted(ends, start, "right"))
                # A header's last token may take in the spaces after it.
                first += bool(first < len(ids) and starts[first] < start and ids[first] in self._added)
                trained[first : np.searchsorted(starts, end)] = value
        trained[:1] = False  # Nothing predicts it.
        return Chat(ids, trained)

    def prompt(self, text: str) -> list[int]:
        """The ids of a user's turn and the header of the reply."""
        rendered = self._templates["default"][0].render([{"role": "user", "content": text}], prompts=True)
        return list(self._backend.encode(rendered, add_special_tokens=False).ids)
