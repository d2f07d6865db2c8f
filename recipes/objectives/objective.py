"""The base class of objectives, and the protocols of their optional methods. docs/objectives.md teaches them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from gacc.launcher.task import Batch
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.backbones.spec import Classes, Workload
from gacc.recipes.data.corpora import text_corpus
from gacc.recipes.data.corpus import Corpus, Style
from gacc.recipes.settings import Data
from gacc.recipes.validation import validated


class Context(NamedTuple):
    """The other two parts of an objective's task."""

    corpus: Corpus
    backbone: Backbone


class Objective(ABC):
    """What a model learns from a corpus. It holds no model and no data, so it serves any backbone of its `style`."""

    style: ClassVar[Style]
    """The kind of head that it needs."""
    ragged: ClassVar[bool] = False
    """Whether its sequences have any lengths, and are packed into one row or padded as `data.packing` says."""
    perplexity: bool = False
    """Whether the mean loss is the logarithm of a perplexity. Overriding `loss` or `count` turns it off."""
    replayable: bool = False
    """Whether `loss` draws no random numbers and reads no tensor's value on the host. Overriding it turns this off."""
    has_dropout: ClassVar[bool] = True
    shares_prefixes: ClassVar[bool] = False
    """Whether the sequences of a packed sample share their first tokens, where the model can."""
    has_reference: ClassVar[bool] = False
    """Whether it compares the model with the one that the run started from. It must then be a `ScoresReplies`."""
    takes_previous: ClassVar[bool] = False
    """Whether it also scores each sample's prompt with the reply of the one before it in the update."""

    @abstractmethod
    def collate(self, samples: list[Any], seeds: list[int], context: Context) -> Batch: ...

    @abstractmethod
    def outline(self, samples: int, tokens: int | None, context: Context) -> Batch:
        """The fullest batch of that many samples, and of at most `tokens`, made up without reading any text."""

    @abstractmethod
    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """The sum of the loss terms, in fp32."""

    def count(self, batch: Batch) -> int:
        """The number of terms in the loss."""
        return batch["labels"].numel()

    def extra_fields(self, batch: Batch) -> Batch:
        """More fields for a batch, worked out on the host from those that it has."""
        return {}

    def corpus(self, data: Mapping[str, Any], backbone: Backbone) -> Corpus:
        """The corpus that the `data` keys name. A `seq_len` that the user did not set is cut to the model's."""
        keys = validated(Data, data, "data")
        backbone.require_style(self.style)
        if "seq_len" not in keys.model_fields_set or "seq_len" in keys.inherited:
            keys = keys.model_copy(update={"seq_len": backbone.fitted_length(keys.seq_len)})
        return self.open_corpus(keys, backbone)

    def open_corpus(self, data: Data, backbone: Backbone) -> Corpus:
        return text_corpus(data, self.style, backbone.run_dir, backbone.tokenizer_name)

    def wants_packing(self, data: Data) -> bool:
        """Whether a batch is to be one row of sequences that do not see each other."""
        return data.packing if self.ragged else data.mask_documents

    def pads(self, context: Context) -> bool:
        """Whether ragged sequences are padded to the longest."""
        is_packed = context.corpus.data.packing and context.backbone.why_unpackable is None
        return self.ragged and not is_packed

    def packed_lengths(self, batch: Batch, context: Context) -> Sequence[int] | None:
        """Each sample's tokens, if the batch is one packed row."""
        return None

    def classes(self, context: Context, read_data: bool) -> Classes | None:
        """A classifier's outputs. Without `read_data` they may be placeholders."""
        return None

    def feeds_types(self, context: Context) -> bool:
        """Whether batches have token types."""
        return False

    def workload(self, context: Context) -> Workload:
        measured = context.corpus.workload()
        return Workload(context.corpus.data.seq_len, predicted=1.0) if measured is None else Workload(*measured)

    def summary_lines(self, context: Context) -> dict[str, str]:
        """More lines for the summary that a run opens with."""
        return {}


class HasMetrics(Protocol):
    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """More sums, which evaluation divides by `count`. So overriding `count` turns inherited ones off."""


class Scores(Protocol):
    def predict(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Tensors with one row for each sample."""

    def score(self, rows: Mapping[str, Tensor]) -> dict[str, float]:
        """Numbers from all the rows of an evaluation."""


class ScoresReplies(Protocol):
    """`HasReference` in launcher/task/comparing.py explains these."""

    def log_probs(self, outputs: Outputs, batch: Batch) -> Tensor: ...

    def scored_batches(self, batch: Batch) -> Sequence[Batch]: ...


class HasLengths(Protocol):
    def length(self, sample: Any) -> int:
        """The sample's tokens, so that ranks and micro-batches get equal work."""


class HasLengthsInContext(Protocol):
    def length_in(self, sample: Any, context: Context) -> int:
        """In place of `length`, where that depends on how the model takes a batch."""
