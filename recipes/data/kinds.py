"""Telling whether a run's data is conversations or text, for an objective that takes either."""

import contextlib
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.recipes.data.chat.forms import ChatFields
from gacc.recipes.data.edition import CURRENT
from gacc.recipes.data.formats.rows import Document, Fields
from gacc.recipes.data.run_assets import RunAssets
from gacc.recipes.data.sources.inputs import Inputs
from gacc.recipes.data.sources.section import FieldsOf
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.settings import Data, check_sources, trained_sources


def has_conversations(data: Data, run_dir: Path | None) -> bool:
    """A run that has weights goes by its own record, and any other by the first row.

    A row that is neither counts as a conversation, whose reader then says what is wrong with it.
    """
    assets = None if run_dir is None else RunAssets(run_dir, {})
    if assets is not None and assets.trained_with() is not None:
        return assets.day() is not None
    if data.path is None and data.mix is None:
        return False
    check_sources(data)
    with contextlib.suppress(InputError):
        first = _first_row(data, ChatFields.from_keys)
        return first is not None and first.record is not None
    with contextlib.suppress(InputError):
        _first_row(data, lambda keys: Fields(keys.text_field, encoding=keys.encoding))
        return False
    return True


def _first_row(data: Data, fields_of: FieldsOf) -> Document | None:
    inputs = Inputs(data, fields_of, CURRENT)
    section = inputs.mix[next(iter(trained_sources(data)))] if inputs.mix else inputs.main
    source = section.source("train")
    return None if isinstance(source, TokenFiles) else next(source.documents(lambda _: None), None)
