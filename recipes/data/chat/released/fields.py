"""Reading a row for a run of an earlier edition."""

from collections.abc import Sequence
from typing import Any

from gacc.recipes.data.chat.forms import ChatFields
from gacc.recipes.data.formats.rows import Document, Storage


class ReleasedFields(ChatFields):
    """Arrow's JSON type stays text. Every null in a typed column counts as absent, and no null in JSON does."""

    def reads_as_json(self) -> bool:
        return False

    def document(
        self, values: Sequence[Any], where: str, classes: Sequence[str] = (), *, names: Sequence[str], storage: Storage
    ) -> Document:
        if storage == "columns":
            values = _without_nulls(list(values))
        return super().document(values, where, classes, names=names, storage=storage)

    def _without_padding(self, turns: list[Any], tools: Any, field: str) -> tuple[list[Any], Any]:
        return turns, tools


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
