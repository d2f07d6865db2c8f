"""Learning an assistant's turns: on gacc's own Llama where that computes the model, else on `transformers`."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from gacc.launcher.data.parts import flattened
from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch, Split
from gacc.ops import direct
from gacc.recipes.backbones.hf import trials
from gacc.recipes.backbones.llama.config import TYPES
from gacc.recipes.data.chat.store import Sample
from gacc.recipes.data.chat.tokens import Chat
from gacc.recipes.data.corpora import chat_corpus
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.sources.inputs import is_quick_to_read
from gacc.recipes.hf import HfTask
from gacc.recipes.llama import LlamaTask, is_native
from gacc.recipes.objectives import batches
from gacc.recipes.task import PLAN_READS_BYTES, TextTask


def sft(
    model: Mapping[str, Any], data: Mapping[str, Any], run_dir: Path | None = None, *, init_run: Path | None = None
) -> TextTask:
    if not (native := LlamaSft(model or {}, data, run_dir, init_run=init_run)).source:
        raise InputError(
            "model.pretrained is not set. Name a hub model or a folder, as in "
            "model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    is_family = native.source.config.get("model_type") in TYPES
    return native if is_native(native, warn=is_family) else HfSft(model, data, run_dir, init_run=init_run)


class Sft(TextTask):
    """What it takes to train a causal task on conversations. A sample is one `Chat`, or `Parts` of several."""

    has_parts = True

    @cached_property
    def corpus(self) -> Corpus:
        assert self.source is not None
        return chat_corpus(self.data, self.run_dir, self.source)

    @property
    def wants_packing(self) -> bool:
        return self.data.packing

    @property
    def pads(self) -> bool:
        return not self.data.packing or self.why_unpackable is not None

    def dataset(self, split: Split) -> Sequence[Sample] | None:
        self.corpus.require_ids_below(self.vocab_size())
        return self.corpus.dataset(split)

    def length(self, sample: Sample) -> int:
        """The tokens that the model reads: in each sequence, those before the last trained one."""
        return sum(len(chat.trained) - 1 - int(chat.trained[::-1].argmax()) for chat in flattened([sample]))

    def collate(self, samples: list[Sample], seeds: list[int]) -> Batch:
        chats = flattened(samples)
        rows = [chat.ids[: self.length(chat)] for chat in chats]
        batch = batches.ragged(rows, [np.flatnonzero(chat.trained) - 1 for chat in chats], pack=not self.pads)
        labels = np.concatenate([chat.trained_labels() for chat in chats])
        return batch | {"labels": torch.from_numpy(labels.astype(np.int64))}

    def packed_lengths(self, batch: Batch) -> Sequence[int] | None:
        return cast(Sequence[int] | None, batch.get("lengths"))

    def workload(self) -> tuple[int, float]:
        return self.corpus.workload() or super().workload()

    def outline(self, samples: int, tokens: int | None = None) -> tuple[nn.Module, Batch]:
        """The fullest micro-batch that the limits allow: the longest conversations, with every token trained."""
        model, longest = self.blank_model(), self.data.seq_len - 1
        whole, rest = divmod(min(samples * longest, max(tokens or samples * longest, longest)), longest)
        lengths = [longest] * whole + [rest] * bool(rest and not self.pads)
        return model, self.collate([Chat(np.zeros(n + 1, np.int64), np.arange(n + 1) > 0) for n in lengths], [])

    def is_quick_to_read(self) -> bool:
        return is_quick_to_read(self.data, PLAN_READS_BYTES)

    def describe_plan(self, read_data: bool) -> tuple[dict[str, str], list[str]]:
        if read_data:
            return self.corpus.describe() | self._packing(), []
        return self._packing(), [
            "Each conversation counts as data.seq_len tokens. --read-data shows and measures them."
        ]

    def describe(self) -> dict[str, str]:
        return super().describe() | self._packing()

    def _packing(self) -> dict[str, str]:
        if not self.pads:
            return {"packing": "a micro-batch is one row, in which no conversation sees another"}
        why = f"this model cannot keep them apart: {self.why_unpackable}" if self.data.packing else "data.packing=false"
        return {"packing": f"off, so conversations are padded, since {why}"}


class LlamaSft(Sft, LlamaTask):
    pass


class HfSft(Sft, HfTask):
    def vocab_size(self) -> int:
        if self.style != "causal":
            raise self.library.source.error("this is a masked language model, and conversations need a causal one.")
        return super().vocab_size()

    def describe_plan(self, read_data: bool) -> tuple[dict[str, str], list[str]]:
        self._packed(self.library.skeleton(self.style, self.model_config()))
        return super().describe_plan(read_data)

    def examine(self, model: nn.Module, rows: Tensor) -> None:
        super().examine(model, rows)
        logits, dtype = partial(self.logits, model), direct.compute_dtype(rows.float())
        if self.pads and trials.sees_length(logits, rows, dtype):
            raise self.library.refused("gives other logits when a row is padded, so the layout would change the run")
