"""The arithmetic of a job: its batch, its updates and its sharding groups."""

import math

from gacc.launcher.config.schema import Config
from gacc.launcher.progress import Progress
from gacc.launcher.samples import split
from gacc.launcher.strategies.accumulation import Accumulation


def batch_size(config: Config, ranks: int) -> int:
    if config.batch.size != "auto":
        return config.batch.size
    steps = config.accumulation.steps
    return config.accumulation.micro_batch * (1 if steps == "auto" else steps) * ranks


def group_size(config: Config, ranks: int, on_node: int) -> int:
    if config.sharding.group_size != "auto":
        return config.sharding.group_size
    return math.gcd(on_node, ranks) if config.groups.hierarchical else ranks


def total_steps(config: Config, samples: int, size: int, progress: Progress) -> int:
    left = (config.train.epochs or 1) * samples - progress.trained
    return config.train.steps or max(progress.step + math.ceil(round(left / size, 9)), 1)


def describe_batch(accumulation: Accumulation, size: int, ranks: int) -> str:
    sizes = split(accumulation, size, ranks)
    steps, largest = len(sizes[0]), max(map(max, sizes))
    bound = "" if ranks * steps * largest == size else "at most "
    return f"{size} samples = {ranks} ranks x {steps} micro-batches x {bound}{largest}"
