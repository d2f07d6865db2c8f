"""The order in which a pipeline stage runs its forward and backward passes."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

Action = tuple[Literal["forward", "backward"], int]
"""A pass, and the number of its micro-batch."""

_COSTS = {"forward": 1, "backward": 2}


class Pipeline(Protocol):
    def order(self, stage: int, stages: int, count: int) -> list[Action]:
        """One forward and one backward for each of `count` micro-batches, which may be fewer than `stages`.

        Each kind of pass goes in the order of the micro-batches. Before its first backward a stage runs no
        fewer forwards than the next stage does.
        """


@dataclass
class Schedules:
    """The shipped orders. `1f1b` keeps one micro-batch's activations for each later stage, and `gpipe` all."""

    schedule: Literal["1f1b", "gpipe"] = "1f1b"

    def order(self, stage: int, stages: int, count: int) -> list[Action]:
        ahead = count if self.schedule == "gpipe" else min(stages - stage - 1, count)
        actions: list[Action] = [("forward", index) for index in range(ahead)]
        for index in range(count):
            if index + ahead < count:
                actions.append(("forward", index + ahead))
            actions.append(("backward", index))
        return actions


def idle_share(pipeline: Pipeline, stages: int, count: int) -> float:
    """The share of an update that a stage waits, if stages cost the same and a backward twice a forward.

    Raises ValueError if the order is incomplete, or would leave the stages waiting for each other.
    """
    queues = [deque(pipeline.order(pipeline_rank, stages, count)) for pipeline_rank in range(stages)]
    for queue in queues:
        _require_complete(queue, count)

    clocks = [0] * stages
    ends: dict[tuple[int, Action], int] = {}  # When each pass is done, by its pipeline rank and its action.
    while any(queues):
        done_before = len(ends)
        for pipeline_rank, queue in enumerate(queues):
            while queue:
                needed = _needed_pass(pipeline_rank, queue[0], stages)
                if needed is not None and needed not in ends:
                    break
                kind, index = queue.popleft()
                ready = 0 if needed is None else ends[needed]
                clocks[pipeline_rank] = max(clocks[pipeline_rank], ready) + _COSTS[kind]
                ends[pipeline_rank, (kind, index)] = clocks[pipeline_rank]
        if len(ends) == done_before:
            raise ValueError("the stages would wait for each other")
    busy = count * sum(_COSTS.values())
    return 1 - busy / max(clocks)


def _require_complete(actions: Sequence[Action], count: int) -> None:
    for kind in _COSTS:
        indices = [index for each_kind, index in actions if each_kind == kind]
        if indices != list(range(count)):
            raise ValueError(f"a stage must run {kind} once for each of the {count} micro-batches, in order")


def _needed_pass(pipeline_rank: int, action: Action, stages: int) -> tuple[int, Action] | None:
    """The pass whose result an action starts from. None for a forward of the first stage."""
    kind, index = action
    if kind == "forward":
        return None if pipeline_rank == 0 else (pipeline_rank - 1, ("forward", index))
    if pipeline_rank == stages - 1:
        return pipeline_rank, ("forward", index)
    return pipeline_rank + 1, ("backward", index)
