"""From a rendered sequence to its ids, and which of them are learnt."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import tokenizers
from numpy.typing import NDArray

from gacc.recipes.data.chat.sequences import Rendered, Target
from gacc.recipes.data.tokenised.tokenising import BATCH_CHARACTERS
from gacc.recipes.data.tokenizers import tokenizer_options
from gacc.recipes.data.tokenizers.tokenizer import Ids, Tokenizer

_CHARACTERS_PER_TOKEN = 8
"""More than most text has. A text is measured before it is tokenised only if it could then exceed `seq_len`."""
MARGIN = 64
"""Tokens past `seq_len` that a long text keeps, so that its cut changes none before."""
_LOOK_BACK = 16
"""How many of a prompt's last tokens the start of a reply could change."""


class Chat(NamedTuple):
    """One sequence: its ids, and for each whether the model learns to predict it."""

    ids: Ids
    trained: NDArray[np.bool_]
    labels: Ids | None = None
    """The ids to predict, if they are not `ids`: a reply may end in a stop token that later prompts do not have."""

    def first(self, count: int) -> "Chat":
        return Chat(self.ids[:count], self.trained[:count], None if self.labels is None else self.labels[:count])

    def trained_labels(self) -> Ids:
        return (self.ids if self.labels is None else self.labels)[self.trained]

    def inputs(self) -> Ids:
        """The ids that the model reads: those before the last trained one."""
        untrained_tail = int(self.trained[::-1].argmax())
        return self.ids[: len(self.ids) - untrained_tail - 1]

    def predicting(self) -> NDArray[np.int64]:
        """The places that predict the trained tokens."""
        return np.flatnonzero(self.trained) - 1

    def prompt_length(self) -> int:
        """The tokens before the first trained one."""
        return int(self.trained.argmax())

    def content(self) -> bytes:
        """All that the log-probability of its trained tokens depends on."""
        inputs = self.inputs()
        return np.concatenate([[len(inputs)], inputs, self.predicting(), self.trained_labels()]).astype("<u4").tobytes()


def plain_backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A copy with no post-processor, which may trim the offsets. The template writes the first token itself."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.post_processor = None
    backend.encode_special_tokens = tokenizer.splits_special
    return backend


class SequenceTokenizer:
    def __init__(self, tokenizer: Tokenizer, seq_len: int) -> None:
        self._backend = plain_backend(tokenizer)
        self._added = set(self._backend.get_added_tokens_decoder())
        self._tokenizer = tokenizer
        self._most = seq_len + MARGIN
        self.long = self._most * _CHARACTERS_PER_TOKEN
        """The number of characters from which a text may be cut."""
        self._header_ids = functools.lru_cache(256)(self.ids_of)

    @functools.cached_property
    def _continuing(self) -> tokenizers.Tokenizer:
        """For a text that goes on from another, and so gets no space before it."""
        backend = plain_backend(self._tokenizer)
        tokenizer_options.apply(backend, {"add_prefix_space": False})
        return backend

    def ids_of(self, text: str) -> list[int]:
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def shortened(self, text: str) -> str:
        """The text, or a start of it that has more than `seq_len` tokens. So memory follows what is kept."""
        size = self.long
        while size < len(text) and len(self.ids_of(text[:size])) <= self._most:
            size *= 2
        return text[:size]

    def encode(self, sequences: Sequence[Rendered]) -> Iterator[list[Chat]]:
        """Each text's ids, as one sequence unless its replies need more."""
        start = 0
        characters = 0
        texts = [self.shortened(rendered.text) for rendered in sequences]
        for stop, text in enumerate(texts, start=1):
            characters += len(text)
            if characters >= 2 * BATCH_CHARACTERS or stop == len(texts):
                encodings = self._backend.encode_batch(texts[start:stop], add_special_tokens=False)
                yield from map(self._chats, encodings, texts[start:stop], sequences[start:stop])
                start = stop
                characters = 0

    def _chats(self, encoding: tokenizers.Encoding, text: str, rendered: Rendered) -> list[Chat]:
        """A text is tokenised whole, as `apply_chat_template` does it.

        A reply gets a sequence of its own if that joins one of its ends to the text beside it in one token, or if it
        quotes a stop token, which later prompts hold as that token.
        """
        ids = encoding.ids
        places = _Places(encoding)
        trained = np.zeros(len(ids) + 1, np.bool_)
        for start, end in rendered.context:
            last = places.first_from(end)
            if places.runs_over(last, end):
                last -= 1
            trained[places.first_from(start) : last] = True
        stops = {}
        apart = []
        for reply in rendered.replies:
            if reply.start > len(text):
                break
            first = places.first_from(reply.start)
            last = places.first_from(reply.end)
            if last and places.runs_over(last, reply.end) and ids[last - 1] == reply.stop:
                last -= 1  # The token has taken in the spaces before it.
            is_joined_to_next = last > first and places.runs_over(last, reply.end)
            if reply.cuts or is_joined_to_next or not self._starts_with_prompt(ids, places, text, reply.start, first):
                trained[first : last + 1] = False
                apart.append(self._alone(text, reply))
                continue
            trained[first : last + 1] = True
            if last == len(ids):
                ids = [*ids, reply.stop]
            elif ids[last] != reply.stop:
                stops[last] = reply.stop
        chat = _chat(ids, trained[: len(ids)], stops)
        if apart and not chat.trained.any():
            return apart
        return [*apart, chat]

    def _starts_with_prompt(self, ids: list[int], places: "_Places", text: str, end: int, count: int) -> bool:
        """Whether the first `count` ids are those of `text[:end]` alone. Only its last few could differ."""
        start = max(count - _LOOK_BACK, 0)
        # Nothing is tokenised across an added token, so from one on the ids must all agree.
        anchor = next((index for index in range(count - 1, start - 1, -1) if ids[index] in self._added), None)
        if anchor is not None:
            return self._header_ids(text[places.start_of(anchor) : end]) == ids[anchor:count]
        if not start:
            return self.ids_of(text[:end]) == ids[:count]
        compared = _LOOK_BACK // 2
        return self.ids_of(text[places.start_of(start) : end])[-compared:] == ids[count - compared : count]

    def _alone(self, text: str, reply: Target) -> Chat:
        prompt = self.ids_of(text[: reply.start])
        answer = text[reply.start : reply.end]
        ids = list(prompt)
        for start, end in itertools.pairwise([0, *reply.cuts, len(answer)]):
            ids += self._continuing.encode(answer[start:end], add_special_tokens=False).ids
        ids.append(reply.stop)
        return _chat(ids, np.arange(len(ids)) >= len(prompt), {})


class _Places:
    """Where an encoding's tokens lie in its text. A list of all their offsets would take longer than encoding."""

    def __init__(self, encoding: tokenizers.Encoding) -> None:
        self._indices = range(len(encoding))
        self._span = cast(Callable[[int], tuple[int, int]], encoding.token_to_chars)

    def start_of(self, index: int) -> int:
        return self._span(index)[0]

    def first_from(self, character: int) -> int:
        """The index of the first token that starts at `character` or later."""
        return bisect.bisect_left(self._indices, (character, 0), key=self._span)

    def runs_over(self, index: int, character: int) -> bool:
        """Whether the token before `index` ends after `character`."""
        return index > 0 and self._span(index - 1)[1] > character


def _chat(ids: list[int], trained: NDArray[np.bool_], stops: dict[int, int]) -> Chat:
    trained[:1] = False  # Nothing predicts it.
    array = np.array(ids, np.uint32)
    if not stops:
        return Chat(array, trained)
    labels = array.copy()
    labels[list(stops)] = list(stops.values())
    return Chat(array, trained, labels)
