"""Getting a task's data sets, and checking that gacc can read them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from torch.utils.data import DataLoader, Dataset

from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config.schema import Config
from gacc.launcher.data.mix import Mix
from gacc.launcher.data.stream import Stream
from gacc.launcher.errors import InputError
from gacc.launcher.model import borrowed
from gacc.launcher.task import Split, Task


def training_samples(task: Task, config: Config) -> Any:
    """The training set: a sequence, or a `Stream` of one that can only be iterated."""
    found: Any = task.dataset("train")
    if _is_stream(found):
        if config.train.steps is None:
            raise InputError("The task's dataset('train') is a stream, which has no epochs. Set train.steps.")
        if config.eval.per_epoch:
            raise InputError(
                "eval.per_epoch is set, and the task's dataset('train') is a stream, which has no epochs. "
                "Use eval.every."
            )
        stream = Stream(found, config.seed)
        borrowed.afterwards(stream.rewind)
        return stream
    samples = _require_indexed(found, "train", ", or to be a stream of single samples in a fixed order")
    if samples is None:
        raise InputError("The task's dataset('train') has no samples.")
    return samples


def eval_samples(task: Task) -> Sequence[Any] | None:
    advice = ". Only the training set may be a stream: put this one in a list"
    return _require_indexed(task.dataset("eval"), "eval", advice)


def _is_stream(samples: object) -> bool:
    if _is_indexed(samples) or isinstance(samples, Mapping | Set | DataLoader):
        return False
    return isinstance(samples, Iterable)


def _is_indexed(samples: object) -> bool:
    if isinstance(samples, Mapping):
        return not samples or 0 in samples
    index = getattr(type(samples), "__getitem__", None)
    return hasattr(samples, "__len__") and index not in (None, Dataset.__getitem__)  # The base class's only raises.


def _require_indexed(samples: Sequence[Any] | None, split: Split, advice: str) -> Sequence[Any] | None:
    """The samples, or None if there are none."""
    if samples is None:
        return None
    if not _is_indexed(samples):
        raise InputError(
            f"The task's dataset({split!r}) is a {type(samples).__name__}. It needs len() and [i], with i from 0"
            f"{advice}."
        )
    return samples if len(samples) else None


def size_of(samples: Any) -> int | None:
    """The length of a training set. None for a stream."""
    return None if isinstance(samples, Stream) else len(samples)


def place_samples(samples: Any, saved: Manifest | None, steps: int, batch_size: int) -> dict[str, str]:
    """Puts a mix's sources where `saved` left them. Returns the summary's lines on a stream or a mix."""
    if isinstance(samples, Stream):
        resume = "uses its state_dict" if samples.is_stateful else "reads it again from the start"
        return {"stream": f"every rank reads all of it, in its own order whatever data.shuffle is; a resume {resume}"}
    if not isinstance(samples, Mix):
        return {}
    progress = Progress() if saved is None else saved.progress
    if saved is not None:
        samples.go_on(saved.states.get("mix"), saved.data.get("fingerprint", ""), progress.position)
    steps_left = max(steps - progress.step, 0)
    return samples.describe(progress.position + steps_left * batch_size)


def data_facts(samples: Any, held_out: Sequence[Any] | None) -> dict[str, Any]:
    """What must be the same on every rank."""
    facts: dict[str, Any] = {}
    if isinstance(samples, Stream):
        facts["the first sample of the stream, which gacc itself divides,"] = samples.first.digest
    else:
        facts["the number of training samples"] = len(samples)
    facts["the number of eval samples"] = 0 if held_out is None else len(held_out)
    return facts
