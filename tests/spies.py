"""Watching the collectives of a rank from inside it."""

import random
import time

from gacc.launcher.distributed.collectives import Group

OPERATIONS = ("all_reduce", "reduce_scatter", "all_gather")


def collectives(job, delay=0.0):
    """A growing list of (communicator, operation, elements, dtype). Rank 1 dawdles for up to `delay` seconds."""
    calls = []
    dice = random.Random(0)

    def spy(operation, original):
        def call(group, tensor, *more):
            if group.size > 1:
                if job.world.rank == 1:
                    time.sleep(dice.random() * delay)
                calls.append((group.process_group.group_name, operation, tensor.numel(), str(tensor.dtype)))
            return original(group, tensor, *more)

        return call

    for operation in OPERATIONS:
        setattr(Group, operation, spy(operation, getattr(Group, operation)))
    return calls


def gradient_reductions(calls):
    """The counts and norms travel in float64."""
    return [call for call in calls if call[1] != "all_gather" and call[3] != "torch.float64"]
