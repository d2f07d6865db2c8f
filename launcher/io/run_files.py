"""Which files in a run folder are gacc's. Whatever replaces, appends to or removes one asks here first.

A file is gacc's if it has one of gacc's names, lies in a folder that is a run, and has the content to match. Most are
known by their format. A tokenizer, labels or weights look the same whoever wrote them, so those get a receipt: an empty
file that is named by their digest, and is made before they are put in place.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder, staging
from gacc.launcher.io import run_formats as formats
from gacc.launcher.io.files import atomic_path

RECEIPTS = ".gacc-receipts"
LOCK = ".lock"
LOCK_OWNER = ".lock-owner"
SWEEP_CONFIG = "multirun.yaml"
WRITTEN_FIRST = (run_folder.CONFIG, run_folder.MODULES)
"""What a run writes at each start, before it reads its data. Runs that a release began may have read them as data."""

_CHECKPOINT = r"checkpoints/(?:step-\d+|partial-\d+|partial-old-step-\d+|damaged-step-\d+-\d+)"
_SUBMISSION = r"slurm/\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(?:_\d+)?"
_UNMISTAKABLE: dict[str, Callable[[Path], bool]] = {
    r"modules\.json": formats.is_modules,
    r"multirun\.yaml": formats.is_sweep_config,
    r"\.lock|\.lock-owner": formats.is_lock,
    r"\.life-\d+\.\d+|\.command-[0-9a-f]{16}(?:-[\d_]+)?": formats.is_empty,
    r"\.gacc-receipts/(?:[0-9a-f]{64}|begun)": formats.is_empty,
    r"\.gacc-receipts/(?:config\.yaml|modules\.json)": Path.is_file,
    rf"{_CHECKPOINT}/(?:manifest\.json(?:\.partial)?|\.manifest\.json\.[0-9a-f]{{32}})": formats.is_manifest,
    rf"{_CHECKPOINT}/part-\d{{5,}}(?:-[0-9a-f]{{16}})?\.safetensors": formats.is_part,
    rf"{_SUBMISSION}/(?:config(?:-\d+)?\.yaml|job(?:-\d+)?\.log|job\.sbatch|interrupted-\d+)": (
        lambda path: formats.is_batch_script(path.with_name("job.sbatch"))
    ),
}
"""The patterns of the names whose content shows who wrote them, in any folder."""
_IN_A_RUN: dict[str, Callable[[Path], bool]] = {
    r"config\.yaml": formats.is_config,
    r"modules\.json": formats.is_list_of_texts,
    r"config\.yaml|modules\.json": formats.is_empty,  # As a machine's crash may leave them.
    r"branch\.json": formats.is_branch,
    r"refit\.json": formats.is_refit,
    r"metrics\.jsonl|logs/dropped\.jsonl": formats.is_metrics,
    r"samples\.jsonl": formats.is_samples,
    r"logs/(?:gacc|rank-\d+)\.log": formats.is_log,
    r"profile/rank-\d+\.json": formats.is_trace,
    r"revisions/[^/]+": formats.is_revision,
    r"wandb-id": formats.is_wandb_id,
}
"""The patterns of the names whose content a user's own file could have too. They count only inside a run."""
WANDB_LINKS = ("wandb/latest-run", "wandb/debug.log", "wandb/debug-internal.log")
_OF_TRACKERS = (
    r"tensorboard/(?:[^/]+/)?events\.out\.tfevents\.[^/]+"
    r"|wandb/(?:(?:offline-)?run-\d{8}_\d{6}-.+|latest-run(?:/.+)?|debug(?:-internal|-cli\.[^/]+)?\.log)"
)
"""The trackers only add files, under new names, and point `WANDB_LINKS` to the newest."""
_WITH_A_RECEIPT = r"labels\.json|(?:tokenizer|pretrained|base|reference)/.+"
_ANY = "|".join([*_UNMISTAKABLE, *_IN_A_RUN, _OF_TRACKERS, _WITH_A_RECEIPT])
_IN_A_PATH = re.compile(rf"(?<=/)(?=(?:{_ANY})$)")
_FOLDERS = {RECEIPTS, "checkpoints", "logs", "profile", "revisions", "tensorboard"}
_FOLDERS |= {"tokenizer", "pretrained", "base", "reference"}

_TOKENIZER_FILES = ("settings.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_MODEL_FILES = ("source.txt", "vocab_size.json", "config.json", "generation_config.json", "chat_template.json")


def is_run(folder: Path) -> bool:
    """Whether gacc has begun a run in `folder`. A start makes the folder of receipts before anything else."""
    if (folder / RECEIPTS).is_dir():
        return True
    marks = (folder / run_folder.MODULES, *folder.glob("checkpoints/step-*/manifest.json"))
    if any(_reads_as(folder, path, _UNMISTAKABLE) for path in marks):
        return True
    both = folder / run_folder.CONFIG, folder / run_folder.METRICS
    return all(_reads_as(folder, path, _IN_A_RUN) and not formats.is_empty(path) for path in both)


def has_our_name(run: Path, path: Path) -> bool:
    return re.fullmatch(_ANY, _name(run, path)) is not None


def is_ours(run: Path, path: Path) -> bool:
    """Whether gacc wrote the file at `path`, in the folder `run`. Only the trackers make links."""
    name = _name(run, path)
    if name in WANDB_LINKS:
        return is_run(run) and (path.is_symlink() or _was_a_link(path))
    if re.fullmatch(_OF_TRACKERS, name):
        return is_run(run)
    if path.is_symlink():
        return False
    if re.fullmatch(_WITH_A_RECEIPT, name):
        return _has_a_receipt(run, path)
    if _reads_as(run, path, _UNMISTAKABLE):
        return True
    return _reads_as(run, path, _IN_A_RUN) and is_run(run)


def _has_a_receipt(run: Path, path: Path) -> bool:
    if (run / RECEIPTS).is_dir():
        return _receipt(run, path, path).exists()
    return path in _released_assets(run)  # A release made no receipts.


def _was_a_link(path: Path) -> bool:
    """Whether `path` is what a copy that follows links, such as `scp -r`, makes of one of `WANDB_LINKS`."""
    return path.is_dir() or any(_is_same(path, log) for log in path.parent.glob(f"*run-*/logs/{path.name}"))


def is_in_a_run(path: Path) -> bool:
    """Whether gacc wrote `path`, as a part of any run folder above it."""
    path = path.absolute()
    text = str(path)
    return any(is_ours(Path(text[: found.start()]), path) for found in _IN_A_PATH.finditer(text))


def is_free(run: Path, path: Path) -> bool:
    """Whether gacc may write at `path`. A link to a device, such as /dev/null, has nothing to lose."""
    return not os.path.lexists(path) or path.is_char_device() or is_ours(run, path)


def require_free(run: Path, paths: Iterable[Path]) -> None:
    for path in paths:
        if taken := staging.blocker(run, _name(run, path)):
            raise in_the_way(taken)
        if not is_free(run, path):
            raise in_the_way(path)


def in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} is not a file that gacc wrote, and a run needs that name for its own. "
        "Move it away, or set another run.dir."
    )


def is_checkpoint(run: Path, folder: Path) -> bool:
    """Whether `folder` is a checkpoint of gacc's, however damaged, or a link to one."""
    if not folder.is_dir():
        return False
    files = list(folder.iterdir())
    return not files or any(_reads_as(run, path, _UNMISTAKABLE) for path in files)


def holds_only_ours(run: Path, folder: Path) -> bool:
    """Whether removing `folder` would remove nothing of a user's."""
    if folder.is_symlink() or not folder.is_dir() or not re.fullmatch(_CHECKPOINT, _name(run, folder)):
        return False
    return all(is_ours(run, path) for path in folder.iterdir())


def contents(run: Path) -> set[Path]:
    """The files and folders with gacc's names, whoever wrote them, and all that is in those folders."""
    found = set()
    for path in run.iterdir():
        if path.name in _FOLDERS and path.is_dir():
            found |= {path, *path.rglob("*")}
        elif has_our_name(run, path):
            found.add(path)
    return found


def begin(run: Path) -> None:
    """Makes `run` a run. One that a release began, which made no receipts, gets them, and copies of `WRITTEN_FIRST`."""
    if (run / RECEIPTS).is_dir():
        return
    with staging.staged(run) as draft:
        (draft / "begun").touch()  # A rename never replaces a folder that has a file.
        for path in _released_assets(run):
            (draft / _receipt(run, path, path).name).touch()
        for name in WRITTEN_FIRST:
            if is_ours(run, run / name):
                shutil.copyfile(run / name, draft / name)
        try:
            draft.rename(run / RECEIPTS)
        except OSError:
            if not (run / RECEIPTS).is_dir():  # Else another rank was first.
                raise


@contextlib.contextmanager
def adding(run: Path, replaced: str | None = None, last: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder, whose files then move to the same names in `run`. All ranks may add the same at once.

    Files of gacc's at or under the name `replaced` go, unless they are added again. The file `last`, which says that
    the rest is whole, is put in place after the others.
    """
    try:
        with staging.staged(run) as draft:
            yield draft
            begin(run)
            sources = {run / path.relative_to(draft): path for path in staging.files_in(draft)}
            _add(run, dict(sorted(sources.items(), key=lambda pair: pair[0] == last)), replaced)
    except OSError as error:
        raise InputError(f"Cannot write in {run}: {error.strerror}. Make room, or move the run.") from None


def _add(run: Path, sources: dict[Path, Path], replaced: str | None) -> None:
    new = {target: source for target, source in sources.items() if not _is_same(target, source)}
    for target, source in new.items():
        _receipt(run, target, source).touch()
    require_free(run, new)
    if replaced:
        for path in (run / replaced, *staging.files_in(run / replaced)):
            if path not in sources and is_ours(run, path):
                path.unlink(missing_ok=True)
    for target, source in new.items():
        staging.move(source, target)


def _is_same(target: Path, source: Path) -> bool:
    digest = staging.digest(target)
    return digest is not None and digest == staging.digest(source)


def unshare(path: Path) -> None:
    """Gives a file that is appended to its own bytes, so that its hard links, as in a backup, stay as they are."""
    if path.is_file() and path.stat().st_nlink > 1:
        with atomic_path(path) as draft:
            shutil.copy(path, draft)


def _name(run: Path, path: Path) -> str:
    return path.relative_to(run).as_posix()


def _reads_as(run: Path, path: Path, kinds: dict[str, Callable[[Path], bool]]) -> bool:
    name = _name(run, path)
    try:
        return any(re.fullmatch(pattern, name) and path.is_file() and test(path) for pattern, test in kinds.items())
    except OSError:
        return False


def _receipt(run: Path, path: Path, content: Path) -> Path:
    """The receipt for the file `content` under the name of `path`."""
    text = ascii((_name(run, path), staging.digest(content)))
    return run / RECEIPTS / hashlib.sha256(text.encode()).hexdigest()


def _released_assets(run: Path) -> set[Path]:
    """What a release kept in `run`, by the records that it wrote beside each kind."""
    if not is_run(run):
        return set()
    found: set[Path] = set()
    tokenizer = run / "tokenizer"
    model = run / "pretrained"
    labels = run / "labels.json"
    if (tokenizer / "settings.json").is_file() and formats.is_tokenizer_settings(tokenizer / "settings.json"):
        found |= {tokenizer / name for name in _TOKENIZER_FILES}
        found |= {*tokenizer.glob("additional_chat_templates/*.jinja")}
        if labels.is_file() and formats.is_labels(labels):
            found.add(labels)
    if (model / "source.txt").is_file():
        found |= {model / name for name in _MODEL_FILES} | {*model.glob("*processor_config.json")}
    weights = run / run_folder.BASE / "model.safetensors"
    if weights.is_file() and formats.is_streamed_weights(weights):
        found.add(weights)
    return {path for path in found if path.is_file() and not path.is_symlink()}
