"""What a plan reads of a job's data and its run folder."""

from dataclasses import dataclass
from typing import Any

from gacc.launcher.assembly import phases
from gacc.launcher.assembly.samples import training_samples
from gacc.launcher.assembly.schedule import describe_schedule, fit_schedule
from gacc.launcher.checkpoint import directory
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.config.schema import Config
from gacc.launcher.task import Task
from gacc.launcher.task.abilities import DescribesPlan, ReadsQuickly, supports


@dataclass(frozen=True)
class Data:
    samples: Any
    """None if the data is not read."""
    resumed: Manifest | None
    """The checkpoint that the run would go on from."""
    lines: dict[str, str]
    notes: list[str]


def read(config: Config, task: Task, batch_size: int, is_asked: bool) -> Data:
    """Reads the data if that is asked for or quick. As in training it comes first, since it may decide the shapes."""
    resumed = directory.newest_manifest(config.run.dir, config.checkpoint.branch_from)
    reads = is_asked or (supports(task, ReadsQuickly) and task.is_quick_to_read())
    task_lines, task_notes = task.describe_plan(reads) if supports(task, DescribesPlan) else ({}, [])
    lines = dict(task_lines)
    samples = None
    if reads:
        samples = training_samples(task, config)
        length = phases.measure_run(config, samples, batch_size, resumed)
        lines |= length.data_lines | describe_schedule(length.config)
    elif config.train.steps is not None:
        lines |= describe_schedule(fit_schedule(config, config.train.steps, resumed))
    return Data(samples, resumed, lines, list(task_notes))
