"""What the shipped tasks share: their text, their batches and what they tell the launcher."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import ValidationError
from torch import nn

from gacc.launcher.checkpoint.adapter import PeftAdapter
from gacc.launcher.config.nodes import Node
from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch, Split, Vocabulary
from gacc.recipes.data.corpora import text_corpus
from gacc.recipes.data.corpus import Corpus, Style
from gacc.recipes.data.sources.inputs import is_quick_to_read
from gacc.recipes.export.files import Export
from gacc.recipes.hub import hub
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.objectives import batches, generation
from gacc.recipes.objectives.masking import predicted
from gacc.recipes.settings import Data, Model

log = logging.getLogger(__name__)

PLAN_READS_BYTES = 32 << 20
"""`gacc plan` reads conversations, or a mix, with up to this much text without being asked."""

NodeT = TypeVar("NodeT", bound=Node)


class TextTask(ABC):
    """The base class of tasks that train on text.

    Building one reads no text and no weights, since `gacc export` and `gacc plan` may have neither.
    """

    why_unpackable: str | None = None
    """Why the model cannot keep packed sequences apart, if it cannot."""

    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        *,
        init_run: Path | None = None,
    ) -> None:
        """Validates the `model` and `data` keys. `init_run` is the run folder of `checkpoint.init_from`."""
        self.keys = _validated(Model, model, "model")
        self._asked = _validated(Data, data, "data")
        self.run_dir, self.init_run = run_dir, init_run
        name = self.keys.pretrained
        self.source = Pretrained(name, run_dir, self.keys.init == "pretrained") if name else None

    @property
    def loss_draws_nothing(self) -> bool:
        return all(getattr(type(self), name).__module__.startswith("gacc.") for name in ("loss", "model"))

    @property
    def keys_own_dropout(self) -> bool:
        return self.loss_draws_nothing and not hasattr(self, "library")

    @property
    def replayable(self) -> bool:
        return self.keys_own_dropout

    @property
    def exports_model_folder(self) -> bool:
        return bool(getattr(self, "export").__module__.startswith("gacc."))  # noqa: B009

    def offers(self, ability: type) -> bool:
        names = ("initialise", "model")
        own = [not getattr(type(self), name).__module__.startswith("gacc.") for name in names if getattr(self, name)]
        named = "initialise" in vars(type(self))
        return ability.__name__ != "Initialises" or named or own != [False, True]

    @cached_property
    def data(self) -> Data:
        """The `data` keys. A `seq_len` that the user did not set is cut to what `model.pretrained` takes."""
        asked = self._asked
        if self.source is None or ("seq_len" in asked.model_fields_set and "seq_len" not in asked.inherited):
            return asked
        return asked.model_copy(update={"seq_len": self.fitted_length(self.source, asked.seq_len)})

    def fitted_length(self, source: Pretrained, seq_len: int) -> int:
        """`seq_len`, or the positions of the model in `source` if those are fewer."""
        return seq_len

    @property
    @abstractmethod
    def style(self) -> Style: ...

    @abstractmethod
    def vocab_size(self) -> int:
        """The size of the model's vocabulary, which may differ from the tokenizer's."""

    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def blank_model(self) -> nn.Module:
        """The model with random weights, built without reading any text."""

    @cached_property
    def corpus(self) -> Corpus:
        return text_corpus(self.data, self.style, self.run_dir, self.keys.pretrained)

    @property
    def perplexity(self) -> bool:
        return self.style != "labelled"

    @property
    def wants_packing(self) -> bool:
        """Whether a batch is to be one row of sequences that do not see each other."""
        return self.data.mask_documents

    def grown(self, vocab_size: int) -> int:
        """The vocabulary of `model.pretrained`, grown to the tokenizer's if the text has added tokens beyond it."""
        assert self.source is not None
        if self.source.resumes:
            return max(self.source.saved_vocab_size(self.run_dir) or 0, vocab_size)
        vocab_size = max(self.source.saved_vocab_size(self.init_run) or 0, vocab_size)
        tokenizer = self.corpus.tokenizer
        grows = tokenizer.has_only_added_tokens_from(vocab_size) and self.corpus.uses_ids_from(vocab_size)
        return tokenizer.size if grows else vocab_size

    def untrained(self, model: nn.Module) -> list[str]:
        """The embeddings and the head, if the vocabulary has grown. LoRA trains them whole, or by `vocabulary`."""
        stored = self._text_config().get("vocab_size")
        if not isinstance(stored, int) or (size := self.corpus.tokenizer.size) <= stored:
            return []
        return [name for name, p in model.named_parameters() if p.shape[:1] == (size,)]

    def vocabulary(self, model: Any) -> Vocabulary | None:
        """A causal model's embedding and head, with the tokenizer's added tokens that the text uses."""
        if self.style != "causal" or not hasattr(model, "get_input_embeddings"):
            return None
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        weights = {
            id(layer._parameters.get("weight")) for layer in layers if isinstance(layer, nn.Embedding | nn.Linear)
        }
        tables = {name: p for name, p in model.named_parameters() if id(p) in weights}
        if not tables:
            return None
        backend = self.corpus.tokenizer.backend
        size = self.vocab_size()
        stored = min(self._text_config().get("vocab_size") or size, *map(len, tables.values()))
        used = self.corpus.trained_ids() | set(self.corpus.stop_ids())
        marks = {*self.corpus.stop_ids(), *(used & backend.get_added_tokens_decoder().keys())}
        if self.keys.init == "random" and self.init_run is None:  # No row is less learnt than another.
            marks = set()
        added = {*range(stored, size), *(used & self.corpus.new_ids())}
        return Vocabulary(list(tables), stored, {id for id in marks if id < stored}, added, backend.id_to_token)

    def _text_config(self) -> dict[str, Any]:
        return self.source.config.get("text_config") or self.source.config if self.source else {}

    def dataset(self, split: Split) -> Sequence[Any] | None:
        size = self.vocab_size()  # First, so that a model that does not fit is refused before any tokenising.
        if self.data.mask_documents:
            self.corpus.document_marks()
        self.corpus.require_ids_below(size)
        return self.corpus.dataset(split)

    def collate(self, samples: list[Any], seeds: list[int]) -> Batch:
        tokenizer = self.corpus.tokenizer
        if self.data.mask_documents:
            return batches.documents(samples, *self.corpus.document_marks())
        if self.style == "causal":
            return batches.causal(samples)
        assert tokenizer.mask_id is not None
        return batches.masked(samples, seeds, tokenizer.mask_id, tokenizer.ordinary_ids)

    def count(self, batch: Batch) -> int:
        labels = batch["labels"]
        return int((labels != batches.IGNORED).sum()) if self.data.mask_documents else labels.numel()

    def tokens(self, batch: Batch) -> int:
        return int(batch["mask"].sum()) if "mask" in batch else batch["tokens"].numel()

    def packed_lengths(self, batch: Batch) -> Sequence[int] | None:
        """Each sample's tokens, if the batch is one packed row. A sample may hold several documents."""
        length = self.data.seq_len
        return (
            [length] * (batch["tokens"].numel() // length) if self.data.mask_documents and "lengths" in batch else None
        )

    def workload(self) -> tuple[int, float]:
        """The length of the sequence that the mean token is in, and the share of tokens that reach the head."""
        return self.data.seq_len, 1.0

    def generate(self, prompts: Sequence[str], most: int, predict: generation.Predict) -> list[str]:
        if self.style != "causal":
            raise InputError(f"eval.prompts is set, and a {self.title()} continues no text. Leave the key out.")
        rows, ends = [self.corpus.prompt(text) for text in prompts], self._export().end_ids()
        settings = self._text_config()
        context = max(settings.get("max_position_embeddings") or settings.get("n_positions") or 0, self.data.seq_len)
        new = generation.continued(rows, most, ends, context, predict)
        return [self.corpus.continuation(row, ids) for row, ids in zip(rows, new, strict=True)]

    def fingerprint(self) -> str:
        return self.corpus.fingerprint()

    def eval_fingerprint(self) -> str:
        return self.corpus.eval_fingerprint()

    def signature(self) -> dict[str, str]:
        return {"data.tokenizer": self.corpus.tokenizer.vocabulary_digest}

    def prepare(self) -> None:
        if self.source:
            self.source.weights_folder()
            self.source.files_folder()
        self.dataset("train")
        self.dataset("eval")

    def outline(self, samples: int) -> tuple[nn.Module, Batch]:
        length = self.data.seq_len
        if self.data.mask_documents:
            return self.blank_model(), batches.documents([np.zeros(length + 1, np.int64)] * samples, None, 1)
        shapes: dict[str, tuple[int, ...]] = {"tokens": (samples, length), "labels": (samples, length)}
        if self.style == "masked":
            shapes |= dict.fromkeys(("positions", "labels"), (samples, predicted(length)))
        return self.blank_model(), {name: torch.zeros(shape, dtype=torch.int64) for name, shape in shapes.items()}

    def is_quick_to_read(self) -> bool:
        return self.data.mix is not None and is_quick_to_read(self.data, PLAN_READS_BYTES)

    def describe_plan(self, read_data: bool) -> tuple[dict[str, str], list[str]]:
        """The lines and notes for `gacc plan`. The demo text is small, so its tokenizer is trained at once."""
        if read_data:
            return {name: line for name, line in self.describe().items() if name.endswith(("read", "left out"))}, []
        notes = ["--read-data shows each source's tokens and epochs."] if self.data.mix else []
        if self.data.tokenizer or self.source:
            return {}, notes
        if not (self.data.path or self.data.mix or self.data.vocab_size):
            with contextlib.suppress(InputError):  # A task may have no use for demo text.
                self.dataset("train")
                return {}, []
        return {}, [*notes, "A tokenizer that is yet to be trained counts at its largest size. --read-data trains it."]

    def complete_export(self, folder: Path) -> None:
        self._export().complete(folder)

    def export_adapter(self, adapter: PeftAdapter, folder: Path) -> None:
        has_base = not adapter.settings.base_is_kept
        if not has_base:
            log.warning(
                "This adapter fits only the weights that checkpoint.init_from gave its run, so its adapter_config.json "
                "names no base. Load it onto an export of that checkpoint, or leave out --adapter."
            )
        elif self.source is None or self.keys.init != "pretrained":
            raise InputError(
                "--adapter: this run's base is its random first weights, which no file holds, so peft would have "
                "nothing to load the adapter onto. Leave the flag out, for the merged model."
            )
        name, revision = hub.origin(self.source.name, self.run_dir) if self.source and has_base else (None, None)
        kind = {"causal": "CAUSAL_LM", "labelled": "SEQ_CLS"}.get(self.style)
        adapter.without_tied_rows().save(folder, name, kind, revision)
        self._export().complete_adapter(folder)

    def _export(self) -> Export:
        return Export(self.corpus, self.source)

    def describe(self) -> dict[str, str]:
        random = ", only its shape and tokenizer" if self.keys.init == "random" else ""
        start = {"pretrained": self.source.name + random} if self.source else {}
        return {"task": self.title(), **start, **self.corpus.describe()}


def _validated(node: type[NodeT], values: Mapping[str, Any], name: str) -> NodeT:
    try:
        return node.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join([name, *map(str, first["loc"][:1])])
        keys = ", ".join(node.model_fields)
        raise InputError(f"{key}={first['input']!r}: {first['msg']}. {name} has the keys {keys}.") from None
