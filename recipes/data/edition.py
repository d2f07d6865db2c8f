"""Which edition of the rules turns a run's files into samples. A run keeps the one that it began with."""

from pathlib import Path
from typing import NamedTuple


class Edition(NamedTuple):
    number: int
    """What a run records as `rules` in `tokenizer/settings.json`. One that records none has 1."""
    run: Path | None = None
    """The folder of the run that goes on by it."""

    @property
    def is_first(self) -> bool:
        """The rules of the first release.

        Every file of a folder is read, rows only by a few endings, no token opens a document, and special tokens
        are text.
        """
        return self.number == 1

    @property
    def keeps_held_out_apart(self) -> bool:
        """Copies of held-out rows, and the evaluation files of a mix's other sources, stay out of training."""
        return self.number >= 3

    @property
    def knows_run_folders(self) -> bool:
        """The files that gacc wrote in run folders are not taken for data."""
        return self.number >= 3

    @property
    def knows_megatron_cache(self) -> bool:
        """The indices that Megatron caches beside its token files are not taken for data."""
        return self.number >= 3

    @property
    def needs_document_marks(self) -> bool:
        """Under `data.mask_documents`, token files that mark no document are refused, and not trained on as one."""
        return self.number >= 3

    @property
    def trains_as_served(self) -> bool:
        """Conversations are rendered as a server renders them, and `tokenizer.json` decides how text is split."""
        return self.number >= 4


CURRENT = Edition(4)
