"""What a text task offers to `gacc generate`, `gacc chat` and `eval.prompts`, beyond `generate` and `next_tokens`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.task.protocol import Batch, Gather

Turn = dict[str, str]
"""A `role` and its `content`. A model of plain text continues a single user's turn."""

Predict = Callable[[Batch], list[int]]
"""From a batch to the chosen token after each of its `predict_indices`."""


class Written(NamedTuple):
    text: str
    """All of it so far. Its last character may lack some of its bytes."""
    has_ended: bool
    """Whether the model has written a stop token."""


class TooLong(InputError):
    """A prompt has more tokens than the model has positions."""


class TriesCache(Protocol):
    def try_cache(self, module: nn.Module, gather: Gather) -> None:
        """Finds out whether a model, or this rank's pipeline stage, gives the same logits with a key-value cache."""


class Streams(Protocol):
    def require_causal(self, asker: str) -> None:
        """Refuses a model that continues no text. The message starts with `asker`."""

    def prepare_to_write(self, model: Any) -> None:
        """May rearrange a loaded model, which will only write text."""

    def next_logits(self, model: Any, batch: Batch) -> Tensor:
        """The logits at the batch's `predict_indices`."""

    def stream(self, turns: Sequence[Turn], most: int, predict: Predict) -> Iterator[Written]:
        """The text after each of at most `most` new tokens. A bad prompt is refused by the call itself."""
