import pytest
import torch

from gacc.launcher.distributed.collectives import Group, Pending
from gacc.launcher.engine.guarded import Guard
from gacc.launcher.training.guards.start import StartGuards
from tests.launcher.training.test_parity import OPTIMIZERS
from tests.ranks import train
from tests.reference import assert_same_run, reference
from tests.toys import Awkward

KEYS = OPTIMIZERS["sgd"] | {"task._target_": "tests.toys.Peeking", "task.held_out": 2, "eval.every": 2}


def delay_gathers(job):
    """The other ranks' weights are NaN until their bucket is waited for. Returns what happened, in order."""
    gather, events = Group.all_gather, []

    def late(group, flat):
        gather(group, flat).wait()
        arrived, own = flat.clone(), group.part(flat).clone()
        group.part(flat.fill_(torch.nan)).copy_(own)
        events.append(("start", flat.data_ptr()))
        return Pending(then=lambda: (flat.copy_(arrived), events.append(("wait", flat.data_ptr()))))

    Group.all_gather = late
    StartGuards.before_training = lambda _: None  # They wait for the weights, and run forwards of their own.
    job.root.model.embed.register_forward_hook(lambda *_: events.append(("embedded", 0)))
    return events


def delay_gathers_unwatched(job):
    job.state.engine.wait()
    Guard.engage = lambda self: None
    return delay_gathers(job)


@pytest.mark.parametrize("stage", [1, 2])
def test_no_weight_is_read_before_it_has_arrived(stage):
    assert_same_run(train(2, KEYS | {"sharding.stage": stage}, delay_gathers), reference(KEYS))


def test_that_test_fails_when_the_waits_are_taken_out():
    result = train(2, KEYS | {"eval.every": None, "scaler.max_skips": 1}, delay_gathers_unwatched, fails=True)
    assert result.column("skipped") == [False, False, True]  # The order is not known yet, so the first gathers wait.


class Backwards(Awkward):
    """Runs its blocks against the order of their names."""

    def logits(self, model, batch):
        x = model.embed(batch["ids"])
        for block in reversed(model.blocks):
            x = block(x)
        return model.logits(x)


def delay_gathers_after_reading_the_weights(job):
    job.state.contents()  # As a run does at its start, to see that the model can be saved.
    return delay_gathers(job)


def test_reading_the_weights_before_training_does_not_decide_their_order():
    keys = {"task._target_": f"{__name__}.Backwards", "train.steps": 3}
    events = train(2, keys, delay_gathers_after_reading_the_weights).seen
    starts, waits = ([bucket for kind, bucket in events if kind == wanted] for wanted in ("start", "wait"))
    assert starts == waits and starts[: len(starts) // 3] != starts[-len(starts) // 3 :]


@pytest.mark.parametrize("overlap", [True, False])
def test_weights_travel_in_the_order_of_use_and_each_module_waits_for_its_own(overlap):
    keys = {"task._target_": f"{__name__}.Backwards", "train.steps": 2, "sharding.overlap": overlap}
    events = train(2, keys, delay_gathers).seen
    starts, waits = ([bucket for kind, bucket in events if kind == wanted] for wanted in ("start", "wait"))
    assert starts == waits
    second_forward = [index for index, (kind, _) in enumerate(events) if kind == "embedded"][1]
    waited = sum(kind == "wait" for kind, _ in events[:second_forward])
    assert waited == (1 if overlap else len(starts) // 2)
