"""Labelled rows as samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.holdout import copies, selection
from gacc.recipes.data.holdout.ranges import ChainedRanges
from gacc.recipes.data.labelled.labels.kinds import SINGLE_LABEL, LabelKind
from gacc.recipes.data.labelled.labels.targets import Targets, texts_in_a_row
from gacc.recipes.data.labelled.pairs import PairTemplate
from gacc.recipes.data.preprocessor import Preprocessor
from gacc.recipes.data.single import SingleCorpus
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.text.samples import framed
from gacc.recipes.data.tokenised.store import Store
from gacc.recipes.data.tokenised.tokenising import tokenise
from gacc.recipes.data.tokenizers.tokenizer import Ids
from gacc.recipes.settings import Data

_MOST_SUSPECTS = 3


@dataclass(frozen=True)
class LabelledRows(Sequence[Any]):
    """Each row's ids, special tokens included, and its target. A pair has its token types too."""

    draws_nothing: ClassVar[bool] = True
    targets: Targets
    rows: ChainedRanges
    seq_len: int
    frame: tuple[list[int], list[int]]
    template: PairTemplate | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        row = self.rows[index]
        if self.template is None:
            before, after = self.frame
            ids = self._text(row)[: self.seq_len - len(before) - len(after)]
            return framed(before, ids, after), self.targets.of(row)
        ids, types = self.template.join(self._text(2 * row), self._text(2 * row + 1))
        return ids, self.targets.of(row), types

    def _text(self, number: int) -> Ids:
        store = self.targets.store
        is_last = number + 1 == len(store.rows)
        stop = None if is_last else store.rows[number + 1, 0]
        return store.tokens[store.rows[number, 0] : stop]


class LabelledCorpus(SingleCorpus):
    """A run's labelled rows. The run keeps the names of the model's outputs, and what it was trained for."""

    def __init__(
        self,
        data: Data,
        label_kind: LabelKind,
        run_dir: Path | None,
        pretrained: str | None,
        ordered: Callable[[list[str]], list[str]],
    ) -> None:
        # Null stands for the default objective, as does a record that lacks the key.
        objective = None if label_kind == SINGLE_LABEL else label_kind.name
        task_settings = {"objective": objective, "pair_field": data.pair_field}
        super().__init__(Preprocessor(data, "labelled", run_dir, pretrained, task_settings))
        self._label_kind = label_kind
        self._ordered = ordered
        self._assets = self.preprocessor.assets
        self._labels: list[str] | None = None
        self._require_same_task()

    def _require_same_task(self) -> None:
        """Refuses what would change the meaning of the run's weights. Another field of pairs is only other data."""
        trained = None if self._assets is None else self._assets.trained_with()
        if trained is None:
            return
        objective = trained.get("objective") or SINGLE_LABEL.name
        pair_field = trained.get("pair_field")
        if objective != self._label_kind.name:
            change = f"task.objective={objective}, not {self._label_kind.name}"
        elif (pair_field is None) != (self.data.pair_field is None):
            change = f"data.pair_field={pair_field or 'null'}, not {self.data.pair_field or 'null'}"
        else:
            return
        raise InputError(
            f"The weights in {self.preprocessor.run_dir} were trained with {change}. Change it back, or use another "
            "run.dir."
        )

    def _cache_name(self, source: Source) -> str:
        return f"rows/{cache.digest(source.digest, self.tokenizer.digest, astuple(self.rules), self._label_kind.name)}"

    def _tokenise(self, source: Source, folder: Path) -> None:
        tokenise(source, self.tokenizer, self.rules, folder, self._label_kind.writer(self.data.label_field))

    def _tokens(self, split: Split) -> Store:
        """Token files hold no labels, and reading them as rows says so."""
        return self._store(split)

    def _boundaries(self, store: Store) -> tuple[copies.Places, Sequence[int]]:
        return store.rows[:: texts_in_a_row(store), 0], ()

    def _select(self, documents: copies.Documents) -> selection.HeldOut:
        return selection.select_rows(documents, self._holdout)

    @property
    def labels(self) -> list[str]:
        """The names of the model's outputs."""
        if self._labels is None:
            saved = None if self._assets is None else self._assets.labels()
            self._labels = saved or self._labels_of_the_text()
        return self._labels

    def labels_if_read(self) -> list[str] | None:
        return self._labels

    def _labels_of_the_text(self) -> list[str]:
        name = self._section.source("train").name
        return self._ordered(self._label_kind.targets.outputs(self._store("train"), name, self.data.label_field))

    @cached_property
    def template(self) -> PairTemplate | None:
        return None if self.data.pair_field is None else PairTemplate(self.tokenizer, self.data.seq_len)

    def dataset(self, split: Split) -> Sequence[Any] | None:
        if split != "train" or self._assets is None:
            return super().dataset(split)
        if not self._assets.has_weights():  # An earlier start may have saved the labels of other rows.
            self._labels = self._labels_of_the_text()
        rows = super().dataset(split)
        self._assets.save_labels(self.labels)
        return rows

    def samples(self, split: Split) -> LabelledRows:
        store = self._store(split)
        rows = self._rows(split, len(store.rows) // texts_in_a_row(store))
        targets = self._label_kind.targets(store, rows.ranges, self.labels, self._store("train"))
        return LabelledRows(targets, rows, self.data.seq_len, self.tokenizer.frame, self.template)

    def framing_ids(self) -> list[int]:
        before, after = self.tokenizer.frame
        special = before + after if self.template is None else self.template.special_ids
        return [*special, self.tokenizer.pad_id or 0]

    def describe(self) -> dict[str, str]:
        lines = self._describe_text()
        trained = self.samples("train").targets
        scored = self.samples("eval").targets
        lines["labels"] = trained.summary()
        suspects = chain(self._empty_texts(), trained.suspects())
        if shown := list(islice(suspects, _MOST_SUSPECTS)):
            lines["check"] = "; ".join(shown)
        if scored:
            lines["baseline"] = trained.baseline(scored)
        return lines

    def _sample_name(self) -> str:
        name = "rows" if self.data.pair_field is None else "pairs"
        return f"{name} of up to {self.data.seq_len}"

    def _empty_texts(self) -> Iterator[str]:
        if self.template is None:
            return
        store = self._store("train")
        lengths = np.diff(store.rows[:, 0], append=len(store.tokens))
        if count := np.count_nonzero(lengths == 0):
            yield f"one of the two texts is empty in {count:,} of the pairs"
