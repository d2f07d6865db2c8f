"""From a row to the sequences that are trained on."""

import itertools
from collections.abc import Mapping, Sequence

from gacc.recipes.data.chat import serving
from gacc.recipes.data.chat.dialogue import ChatFormat, Dialogue
from gacc.recipes.data.chat.forms import Conversation
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.sequences import Rendered, sequences_of
from gacc.recipes.data.chat.serving import Request
from gacc.recipes.data.chat.shapes import Shapes
from gacc.recipes.data.chat.stops import Vocabulary
from gacc.recipes.data.chat.template import Template
from gacc.recipes.data.chat.tokens import Chat, SequenceTokenizer
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.settings import Data


class Encoder:
    VERSION = 4
    """Part of the name of conversations in the cache. It must change whenever their tokens do."""

    def __init__(self, tokenizer: Tokenizer, templates: Mapping[str, Template], data: Data, stops: list[int]) -> None:
        """`templates` has `default`, and may have `tool_use`. `stops` are the ids at which the model stops."""
        added = tokenizer.backend.get_added_tokens_decoder()
        by_text = {token.content: id for id, token in added.items() if token.content.strip()}
        _, closing = tokenizer.document_frame
        vocabulary = Vocabulary(by_text, stops, eos=closing[-1] if closing else tokenizer.eos_id)
        variables = {name: value for name, value in data.template_args.items() if value is not None}
        self._formats = {kind: ChatFormat(each, variables, vocabulary) for kind, each in templates.items()}
        self._shapes = Shapes(self._formats["default"], data.train_on)
        self._tokens = SequenceTokenizer(tokenizer, data.seq_len)
        self._train_on = data.train_on

    def stop_ids(self) -> list[int]:
        """The ids that end replies, that of a plain reply first."""
        ids = itertools.chain.from_iterable(format.stops.ids for format in self._formats.values())
        return list(dict.fromkeys(ids))

    def render(self, conversation: Conversation) -> list[Rendered] | None:
        """None for a row that is marked as not to be learnt."""
        request = serving.request_of(conversation)
        if request is None:
            return None
        has_own_template = "tools" in request.variables and "tool_use" in self._formats
        dialogue = Dialogue(self._formats["tool_use" if has_own_template else "default"], request)
        sequences = self._shapes.sequences_of(dialogue)
        if not sequences:
            sequences = sequences_of(dialogue, self._train_on, _LengthCheck(self._tokens))
        return sequences

    def encode(self, conversations: Sequence[Sequence[Rendered]]) -> list[list[Chat]]:
        """Each conversation's sequences."""
        encoded = self._tokens.encode(list(itertools.chain.from_iterable(conversations)))
        found = []
        for sequences in conversations:
            chats = []
            for _ in sequences:
                chats += next(encoded)
            found.append(chats)
        return found

    def prompt(self, turns: Sequence[Message]) -> list[int]:
        """The ids of some turns and of the header of the reply."""
        dialogue = Dialogue(self._formats["default"], Request(list(turns), {}))
        return self._tokens.ids_of(dialogue.render(dialogue.messages, as_prompt=True))


class _LengthCheck:
    """Tells whether a conversation's prompts have passed `seq_len`. It measures again only once they have doubled."""

    def __init__(self, tokens: SequenceTokenizer) -> None:
        self._tokens = tokens
        self._measured_from = tokens.long

    def __call__(self, prompt: str) -> bool:
        if len(prompt) <= self._measured_from:
            return False
        self._measured_from = 2 * len(prompt)
        return len(self._tokens.shortened(prompt)) < len(prompt)
