"""The editions of the rules that turn a run's files into samples. A run keeps the edition that it began with."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gacc.recipes.data.formats import detection, first_edition, readers
from gacc.recipes.data.formats.rows import Advance, Document, Fields


class Edition(NamedTuple):
    """The defaults are the rules of a new run."""

    number: int
    """What a run records as `rules` in `tokenizer/settings.json`. One that records none has 1."""
    run: Path | None = None
    """The folder of the run that goes on by this edition."""

    training_format_of: Callable[[Path, Fields], str] = detection.format_of
    eval_format_of: Callable[[Path, Fields], str] = detection.format_of
    read: Callable[[str, Path, Fields, Advance], Iterator[Document]] = readers.read

    knows_dataset_folders: bool = True
    """A folder gives only the split that is asked for, and no bookkeeping of Spark or `datasets`."""
    knows_special_tokens: bool = True
    """The tokenizer's first token opens a document, and a special token that is typed in a text is that token."""
    keeps_held_out_apart: bool = True
    """Copies of held-out rows, and the evaluation files of a mix's other sources, stay out of training."""
    knows_run_folders: bool = True
    """The files that gacc wrote in run folders are not taken for data."""
    knows_megatron_cache: bool = True
    """The indices that Megatron caches beside its token files are not taken for data."""
    needs_document_marks: bool = True
    """Under `data.mask_documents`, token files with no document boundary are refused, and not trained on as one."""
    trains_as_served: bool = True
    """Conversations are rendered as a server renders them, and `tokenizer.json` decides how text is split."""

    def note(self) -> str:
        """What the summary adds to a count of samples."""
        return "" if self.number == CURRENT.number else ", by the rules of the gacc that began this run"


CURRENT = Edition(4)
_THIRD = CURRENT._replace(number=3, trains_as_served=False)
_SECOND = _THIRD._replace(
    number=2,
    keeps_held_out_apart=False,
    knows_run_folders=False,
    knows_megatron_cache=False,
    needs_document_marks=False,
)
FIRST = _SECOND._replace(
    number=1,
    training_format_of=first_edition.training_format_of,
    eval_format_of=first_edition.format_of,
    read=first_edition.read,
    knows_dataset_folders=False,
    knows_special_tokens=False,
)


def edition_of_run(number: int, run: Path) -> Edition:
    earlier = {edition.number: edition for edition in (FIRST, _SECOND, _THIRD)}
    return earlier.get(number, CURRENT)._replace(number=number, run=run)
