"""A trace that passes over alike blocks, against one that runs them all."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from gacc.launcher.plan import hardware, repeats, trace
from gacc.launcher.plan.predict import predict
from tests.cli import gacc_here
from tests.ranks import configure

DEPTH = 12


class Block(nn.Module):
    runs = 0

    def __init__(self, inner):
        super().__init__()
        self.up = nn.Linear(8, inner)
        self.down = nn.Linear(inner, 8)

    def forward(self, x, notes=None):
        Block.runs += 1
        if notes is not None:
            notes.append(x.sum())
        return x + self.down(self.up(x).tanh())


def plain(model, x):
    return model(x)


def twice(model, x):
    return model(x) * model(2 * x)


def checkpointed(model, x):
    return checkpoint_sequential(model, 2, x.requires_grad_(), use_reentrant=False)


def with_work_between(model, x):
    for block in model:
        x = block(x).sigmoid()
    return x


def with_notes(model, x):
    notes = []
    for block in model:
        x = block(x, notes)
    return x * notes[DEPTH - 1]


class Deep:
    def __init__(self, forward, widths):
        self.forward = globals()[forward]
        self.widths = widths

    def model(self):
        return nn.Sequential(*(Block(self.widths[number % len(self.widths)]) for number in range(DEPTH)))

    def outline(self, samples):
        return self.model(), {"x": torch.zeros(samples, 8)}

    def loss(self, model, batch):
        return self.forward(model, batch["x"]).sum()

    def dataset(self, *_):
        raise AssertionError("the data was read")

    collate = count = dataset


def traces(monkeypatch, run, examples):
    """The traces that `run` makes, with modules by name."""
    found = []

    def record(setup, *args):
        recorded = real_record(setup, *args)
        names = {module: name for name, module in setup.root.model.named_modules()}
        for each in recorded:
            events = [event._replace(subject=names.get(event.subject, event.subject)) for event in each.events]
            found.append((events, each.reached, each.kept, each.parked))
        return recorded

    real_record = trace.record
    with monkeypatch.context() as patch:
        patch.setattr(trace, "record", record)
        patch.setattr(repeats, "_EXAMPLES", examples)
        run()
    assert found
    return found


@pytest.mark.parametrize(
    ("forward", "widths", "runs"),
    [
        ("plain", [16], 5),
        pytest.param("plain", [16, 32], 8, marks=pytest.mark.slow),
        pytest.param("with_work_between", [16], DEPTH, marks=pytest.mark.slow),
        *(pytest.param(name, [16], None, marks=pytest.mark.slow) for name in ("twice", "checkpointed", "with_notes")),
    ],
)
def test_the_short_cut_changes_no_event(monkeypatch, forward, widths, runs):
    task = {"_target_": f"{__name__}.Deep", "forward": forward, "widths": widths}
    config = configure({"task": task, "device": "cpu"})

    def run():
        Block.runs = 0
        predict(config, hardware.assume(config))

    quick = traces(monkeypatch, run, repeats._EXAMPLES)
    assert runs in (None, Block.runs)
    assert quick == traces(monkeypatch, run, DEPTH)


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "+recipe=llama model.layers=8 lora.rank=4 activation_checkpointing=true offload.activations=true",
        "+recipe=llama model.layers=8 activation_checkpointing=selective",
        "+recipe=gpt model.layers=14 model.dropout=0.1 pipeline.stages=2 launch.nproc=2",
    ],
)
def test_the_shipped_models_take_the_short_cut_unchanged(monkeypatch, line):
    passed_over = []
    fill = repeats.Repeats._filled

    def filled(self, trace, sweep):
        result = fill(self, trace, sweep)
        passed_over.extend(sweep.passed_over)
        return result

    def run():
        assert gacc_here("plan", *line.split(), "--gpu", "80GB").status == 0

    monkeypatch.setattr(repeats.Repeats, "_filled", filled)
    assert traces(monkeypatch, run, repeats._EXAMPLES) == traces(monkeypatch, run, 99)
    assert len(passed_over) >= 3
