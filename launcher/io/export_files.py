"""Which files in an export's folder are gacc's, and putting a new export in their place.

An export leaves a record of its files' digests. A file that no longer matches it has become the user's.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.launcher.io import released_exports, staging
from gacc.launcher.io.progress import progress

RECORD = ".gacc-export.json"
CARD = "README.md"
BASE_CARD = "BASE_MODEL_CARD.md"
"""The card of the model that a run started from."""

_SHARD = f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", _SHARD)
WHOLE_MODEL = ("config.json", *WEIGHTS)
ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
_OF_SOME_TOKENIZERS = (
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json"),
    *("tokenizer.model", "vocab.txt", "vocab.json", "merges.txt"),
)
SETTINGS = ("config.json", "generation_config.json")
GROUPS = (WEIGHTS, ADAPTER, (*TOKENIZER, *_OF_SOME_TOKENIZERS), SETTINGS)
"""Files that a loader reads together. An export that writes one of a group allows no user's file among the others."""

DOCUMENTS = (
    *("*.md", "*.pdf", "*.png", "*.jpg", "*.jpeg", "*.svg", ".gitattributes"),
    *("README*", "*LICEN[CS]E*", "Licen[cs]e*", "licen[cs]e*", "*NOTICE*", "Notice*", "COPYING*", "USE_POLICY*"),
    *("AUTHORS*", "CITATION*", "PATENTS*"),
)
"""The files of a model's folder that no loader reads."""

Record = dict[str, list[str]]
"""Each file's name, with its digest. While an export replaces another, it has both of theirs."""


def read(out: Path) -> Record | None:
    """The record in `out`. None if there is none, or if a user's file has its name."""
    try:
        files = json.loads((out / RECORD).read_bytes())["exported_by_gacc"]
        return {name: list(digests) for name, digests in files.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def earlier(out: Path) -> set[Path]:
    """The files of an earlier export in `out` that are still as gacc wrote them."""
    record = read(out)
    if record is None:
        return released_exports.files(out)
    found = _digests("Checking the earlier export", {name: out / name for name in record})
    return {out / name for name, digests in record.items() if found[name] in digests}


def _digests(title: str, paths: Mapping[str, Path]) -> dict[str, str | None]:
    digests = {}
    with progress(title, len(paths)) as advance:
        for name, path in paths.items():
            digests[name] = staging.digest(path)
            advance(1)
    return digests


def in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} is not from an earlier export of gacc's, or has been changed since, and the export would replace it "
        "or be loaded with it. Move it away, or export to another folder."
    )


@contextlib.contextmanager
def replacing(out: Path, old: set[Path], check: Callable[[set[Path]], None]) -> Iterator[Path]:
    """Yields an empty folder, whose files then take the place of `old` in `out`. A failure leaves `out` as it was.

    `check` gets the paths that are to be written, and may refuse them.
    """
    if os.path.lexists(out / RECORD) and read(out) is None:
        raise in_the_way(out / RECORD)
    made = [path for path in (out, *out.parents) if not os.path.lexists(path)]
    try:
        with staging.staged(out) as parent:
            # It has the name of `out`, and a parent of its own, for a task that writes `folder.with_suffix(".zip")`.
            draft = parent / out.resolve().name
            draft.mkdir()
            yield draft
            sources = {os.path.relpath(path, draft): path for path in staging.files_in(parent)}
            check({out / name for name in sources})
            _replace(out, old, sources)
            for folder in filter(Path.is_dir, draft.rglob("*")):
                (out / folder.relative_to(draft)).mkdir(parents=True, exist_ok=True)
        staging.clear_abandoned(out)
    finally:
        with contextlib.suppress(OSError):  # Only if nothing was written.
            for path in made:
                path.rmdir()


def _replace(out: Path, old: set[Path], sources: dict[str, Path]) -> None:
    new = _to_write(out, old, sources)
    recorded = read(out) or {}
    before: Record = {}
    for path in old:
        name = path.relative_to(out).as_posix()
        before[name] = recorded.get(name) or [str(staging.digest(path))]

    # The record lists both exports meanwhile, so that after a kill all of their files are still known as gacc's.
    _write(out, {name: before.get(name, []) + new.get(name, []) for name in before | new})
    for name in before.keys() - new.keys():
        if (out / name).parent.resolve().is_relative_to(out.resolve()):
            _remove(out, out / name)
    for name in new:
        staging.move(sources[name], out / name)
    _write(out, new)


def _to_write(out: Path, old: set[Path], sources: dict[str, Path]) -> Record:
    """The record of the new export. A user's file in its way is refused, or stays theirs if it has the same bytes."""
    new: Record = {}
    for name, digest in _digests("Taking checksums", sources).items():
        if taken := staging.blocker(out, name):
            raise in_the_way(taken)
        path = out / name
        if path in old or not os.path.lexists(path):
            new[name] = [str(digest)]
        elif staging.digest(path) != digest:
            raise in_the_way(path)
    return new


def _remove(out: Path, path: Path) -> None:
    path.unlink()
    with contextlib.suppress(OSError):
        for folder in path.relative_to(out).parents[:-1]:
            (out / folder).rmdir()


def _write(out: Path, record: Record) -> None:
    with staging.staged(out) as draft:
        (draft / RECORD).write_text(json.dumps({"exported_by_gacc": record}, indent=2, sort_keys=True) + "\n")
        staging.move(draft / RECORD, out / RECORD)
