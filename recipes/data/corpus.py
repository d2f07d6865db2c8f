"""What tasks and exports ask of a run's data. `corpora.py` makes each kind of corpus."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import InputError
from gacc.recipes.data.preprocessor import Preprocessor
from gacc.recipes.data.sources.source import Split as Split
from gacc.recipes.data.tokenised.rules import Rules
from gacc.recipes.data.tokenised.rules import Style as Style
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.settings import Data


class Corpus(ABC):
    """A run's data: its tokenizer, and its train and eval samples. It is a `SingleCorpus`, or a mix of those.

    Nothing is read until it is needed, since an export or a plan may have no text to read.
    """

    def __init__(self, preprocessor: Preprocessor, data: Data) -> None:
        self.preprocessor = preprocessor
        self.data = data
        self.style: Style = preprocessor.style

    @abstractmethod
    def samples(self, split: Split) -> Sequence[Any]:
        """A split's samples. Unlike `dataset`, it saves nothing in the run folder."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the training samples, whatever the files are called and however they were saved."""

    @abstractmethod
    def eval_fingerprint(self) -> str: ...

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The summary's lines on the data, by their titles."""

    @abstractmethod
    def id_counts(self, split: Split) -> list[NDArray[np.int64]]:
        """How often each id occurs, in each source that a path of this split names."""

    def dataset(self, split: Split) -> Sequence[Any] | None:
        """A split's samples, or None if it has none. For training, it saves the tokenizer in the run folder."""
        samples = self.samples(split)
        if split == "train":
            self.check()
            self.preprocessor.save()
        return samples or None

    def check(self) -> None:  # noqa: B027
        """Refuses training samples that are each sound, and of no use as a whole."""

    def workload(self) -> tuple[int, float] | None:
        """The length of the sequence that the mean token is in, and the share of tokens that are trained.

        Only conversations have one, once they are read.
        """
        return None

    def framing_ids(self) -> list[int]:
        """The ids that a batch may hold beyond those of the text, such as [CLS] and padding."""
        return []

    def trained_ids(self) -> set[int]:
        """The ids that the training text holds."""
        ids: set[int] = set()
        for counts in self.id_counts("train"):
            ids.update(np.flatnonzero(counts).tolist())
        return ids

    def used_ids(self) -> set[int]:
        """The ids that a batch of either split may hold."""
        held_out = [np.flatnonzero(counts).tolist() for counts in self.id_counts("eval")]
        return self.trained_ids().union(self.framing_ids(), *held_out)

    def uses_ids_from(self, vocab_size: int) -> bool:
        """Whether a batch may hold an id of `vocab_size` or more."""
        return self.tokenizer.size > vocab_size and self._largest_id() >= vocab_size

    def require_ids_below(self, vocab_size: int) -> None:
        inputs = self.preprocessor.inputs
        name = self.preprocessor.tokenizer_name
        inputs.check_kinds()
        for files in inputs.token_files():
            files.require_ids_below(vocab_size, name)
        if self.uses_ids_from(vocab_size):
            raise InputError(
                f"The tokenizer {name} gives the id {self._largest_id()}, beyond the model's vocabulary of "
                f"{vocab_size:,}. Use the model's own tokenizer (data.tokenizer=null), or a larger model."
            )

    def _largest_id(self) -> int:
        largest = max(self.framing_ids(), default=0)
        for counts in self.id_counts("train") + self.id_counts("eval"):
            largest = int(np.flatnonzero(counts).max(initial=largest))
        return largest

    @property
    def tokenizer(self) -> Tokenizer:
        return self.preprocessor.tokenizer

    @property
    def rules(self) -> Rules:
        return self.preprocessor.rules

    def named_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that `data.tokenizer` or `model.pretrained` names, read anew."""
        return self.preprocessor.named_tokenizer()

    def templates_in_use(self) -> dict[str, str]:
        """The chat templates that the samples are rendered with, by name. Plain text and rows have none."""
        return self.preprocessor.templates_in_use()

    def vocab_size_hint(self) -> int:
        """The tokenizer's size without reading any text, so an upper bound if the tokenizer is yet to be trained."""
        return self.preprocessor.vocab_size_hint()

    def document_marks(self) -> tuple[int | None, int | None]:
        """The ids that open and that close a document, by which `data.mask_documents` tells them apart."""
        return self.preprocessor.document_marks()

    def stop_ids(self) -> list[int]:
        """The ids that end what a causal model learns to write."""
        return self.preprocessor.stop_ids()

    def new_ids(self) -> set[int]:
        """The ids of the tokens that gacc added to the tokenizer for this run."""
        return self.preprocessor.new_ids()

    def prompt(self, text: str) -> list[int]:
        """The ids that a causal model continues `text` from."""
        return self.preprocessor.prompt(text)

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """The text that the ids `new` add to `prompt`."""
        return self.preprocessor.continuation(prompt, new)
