"""From the `data` keys to labelled rows as samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.formats.rows import Fields
from gacc.recipes.data.holdout import copies
from gacc.recipes.data.holdout import selection as held_out
from gacc.recipes.data.labelled.labels.kinds import SINGLE_LABEL, LabelKind
from gacc.recipes.data.labelled.labels.targets import Targets, texts_in_a_row
from gacc.recipes.data.labelled.pairs import PairTemplate
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.text.corpus import Corpus
from gacc.recipes.data.text.samples import ChainedRanges, framed
from gacc.recipes.data.tokenised.store import Store
from gacc.recipes.data.tokenised.tokenising import tokenise
from gacc.recipes.data.tokenizers.tokenizer import Ids
from gacc.recipes.settings import Data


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
        row, (before, after) = self.rows[index], self.frame
        if self.template is None:
            ids = self._text(row)[: self.seq_len - len(before) - len(after)]
            return framed(before, ids, after), self.targets.of(row)
        ids, types = self.template.join(self._text(2 * row), self._text(2 * row + 1))
        return ids, self.targets.of(row), types

    def _text(self, number: int) -> Ids:
        table, tokens = self.targets.store.rows, self.targets.store.tokens
        return tokens[table[number, 0] : table[number + 1, 0] if number + 1 < len(table) else None]


class LabelledCorpus(Corpus):
    """A run's labelled rows. The run keeps the names of the model's outputs, and what it was trained for."""

    def __init__(
        self,
        data: Data,
        label_kind: LabelKind = SINGLE_LABEL,
        run_dir: Path | None = None,
        pretrained: str | None = None,
        ordered: Callable[[list[str]], list[str]] = list,
    ) -> None:
        """`ordered` gives the labels in the order of the classifier that training starts from, if it has them."""
        self._label_kind, self._ordered = label_kind, ordered
        super().__init__(data, "labelled", run_dir, pretrained)
        self.sample_name = "rows of up to" if data.pair_field is None else "pairs of up to"
        if self._assets is not None and (trained := self._assets.trained_with()) is not None:
            self._require_same_task(trained)

    def _settings(self) -> dict[str, Any]:
        # Null stands for the default, as does a record that lacks the key.
        objective = None if self._label_kind.name == SINGLE_LABEL.name else self._label_kind.name
        return super()._settings() | {"objective": objective, "pair_field": self.data.pair_field}

    def _require_same_task(self, trained: dict[str, Any]) -> None:
        """Refuses what would change the meaning of the run's weights. Another field of pairs is only other data."""
        objective, pair = trained.get("objective") or SINGLE_LABEL.name, trained.get("pair_field")
        if objective != self._label_kind.name:
            change = f"task.objective={objective}, not {self._label_kind.name}"
        elif (pair is None) != (self.data.pair_field is None):
            change = f"data.pair_field={pair or 'null'}, not {self.data.pair_field or 'null'}"
        else:
            return
        raise InputError(
            f"The weights in {self._run_dir} were trained with {change}. Change it back, or use another run.dir."
        )

    @cached_property
    def labels(self) -> list[str]:
        """The names of the model's outputs."""
        return (self._assets and self._assets.labels()) or self._labels_of_the_text()

    def labels_if_read(self) -> list[str] | None:
        return vars(self).get("labels")

    @cached_property
    def template(self) -> PairTemplate | None:
        return None if self.data.pair_field is None else PairTemplate(self.tokenizer, self.data.seq_len)

    def dataset(self, split: Split) -> LabelledRows | None:
        """A split's rows, or None if it has none."""
        if split == "train" and self._assets is not None and not self._assets.has_weights():
            self.labels = self._labels_of_the_text()
        rows = self.samples(split)
        if split == "train" and self._assets is not None:
            self._assets.save_tokenizer(self.tokenizer)
            self._assets.save_labels(self.labels)
        return rows or None

    def samples(self, split: Split) -> LabelledRows:
        store = self._store(split)
        rows = self._share(split, len(store.rows) // texts_in_a_row(store))
        targets = self._label_kind.targets(store, rows.ranges, self.labels, self._store("train"))
        return LabelledRows(targets, rows, self.data.seq_len, self.tokenizer.frame, self.template)

    def _labels_of_the_text(self) -> list[str]:
        store, source = self._store("train"), self._source("train")
        return self._ordered(self._label_kind.targets.outputs(store, source.name, self.data.label_field))

    def _answers(self) -> dict[str, str]:
        train, scored = self.samples("train").targets, self.samples("eval").targets
        lines = {"labels": train.summary()}
        if suspects := "; ".join(islice(chain(self._empty_texts(), train.suspects()), 3)):
            lines["check"] = suspects
        return lines | ({"baseline": train.baseline(scored)} if scored else {})

    def _empty_texts(self) -> Iterator[str]:
        store = self._store("train")
        if self.template and (count := np.count_nonzero(np.diff(store.rows[:, 0], append=len(store.tokens)) == 0)):
            yield f"one of the two texts is empty in {count:,} of the pairs"

    def _added_ids(self) -> list[int]:
        before, after = self.tokenizer.frame
        return [*(self.template.special_ids if self.template else before + after), self.tokenizer.pad_id or 0]

    def _fields(self) -> Fields:
        return super()._fields()._replace(label=self.data.label_field, pair=self.data.pair_field)

    def _tokens(self, split: Split) -> Store:
        return self._store(split)

    def _boundaries(self, store: Store) -> tuple[copies.Places, Sequence[int]]:
        return store.rows[:: texts_in_a_row(store), 0], ()

    def _choose(self, documents: copies.Documents) -> held_out.Choice:
        return held_out.choose_rows(documents)

    def _entry(self, source: Source) -> tuple[str, Callable[[Path], None]]:
        name = f"rows/{cache.digest(source.digest, self.tokenizer.digest, astuple(self.rules), self._label_kind.name)}"
        labels = self._label_kind.writer(self.data.label_field)
        return name, lambda folder: tokenise(source, self.tokenizer, self.rules, folder, labels)
