"""Training sets with no length, and random augmentation in those that have one."""

import itertools
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from gacc.launcher.data.mix import Mix, Source
from gacc.launcher.errors import BadSample, InputError
from tests import ranks
from tests.cli import gacc_forked
from tests.launcher.checkpoint.runs import go, go_each, log, names, rows


def sample(index):
    return {"x": torch.tensor([index % 11 / 5, index % 3 - 1.0]), "index": index}


def augmented(index):
    return {"x": torch.rand(2) + np.random.rand() + random.random(), "index": index}


class Plain(IterableDataset):
    """Notes the first sample of each pass in the file `notes`, and kills its process at the sample `fatal`."""

    def __init__(self, size, make, notes, fatal):
        self.size, self.make, self.notes, self.fatal, self.place = size, make, notes, fatal, 0

    def __iter__(self):
        if self.notes:
            with Path(self.notes).open("a") as file:
                print(self.place, file=file)
        while self.place < self.size:
            if self.place == self.fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            self.place += 1
            yield self.make(self.place - 1)


class Resumable(Plain):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Lagging(Resumable):
    """Its state is one sample behind, as that of a generator which counts after its `yield` is."""

    def state_dict(self):
        return {"place": max(self.place - 1, 0)}


class Indexed:
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


class Fitting:
    def __init__(self, kind, size=60, augment=False, notes=None, fatal=None, skip=None):
        make = augmented if augment else lambda index: sample(index + (skip is not None and index >= skip))
        rank = dist.get_rank() if dist.is_initialized() else 0
        self.make = {
            "list": lambda: Indexed(size, make),
            "mix": lambda: Mix({"only": Source(Indexed(size, make))}),
            "generator": lambda: map(make, range(size)),
            "divided": lambda: map(make, itertools.count(rank, 2)),
            "unsendable": lambda: (make(index) | {"f": lambda: 0} for index in range(size)),
            "loader": lambda: DataLoader(range(size)),
            "set": lambda: set(range(size)),
        }.get(kind) or (lambda: globals()[kind](size, make, notes, fatal))

    def model(self):
        return nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))

    def dataset(self, split):
        return self.make() if split == "train" else None

    def collate(self, samples, seeds):
        """Takes its samples apart, as it may with any data set that makes them anew."""
        x = torch.stack([each.pop("x") for each in samples])
        return {
            "x": x,
            "y": torch.tensor([[each["index"] % 4 + seed % 5 / 5] for each, seed in zip(samples, seeds, strict=True)]),
        }

    def count(self, batch):
        return len(batch["x"])

    def loss(self, model, batch):
        return (model(batch["x"]) - batch["y"]).square().sum()


class Measured(Fitting):
    def length(self, sample):
        return 1 + int(sample["x"][0] * 3)


MEASURED = {"task._target_": f"{__name__}.Measured"}


def keys(kind, **more):
    own = {"task._target_": f"{__name__}.Fitting", "task.kind": kind, "train.steps": 8, "optimizer.lr": 0.05}
    return own | {key.replace("__", "."): value for key, value in more.items()}


def losses(folder):
    return [row["loss"] for row in rows(folder)]


@pytest.fixture(scope="module")
def listed():
    """The curves of the samples in a list, without and with augmentation."""
    results = ranks.train_each(1, [keys("list"), keys("list", task__augment=True)])
    return [pytest.approx(result.column("loss"), rel=1e-5) for result in results]


@pytest.mark.parametrize("size", [1, 3])
def test_a_stream_gives_the_curve_of_a_list(listed, size):
    cases = [
        keys("Plain", data__shuffle=True),
        keys("generator", sharding__stage=3, accumulation__steps=3),
        keys("Resumable", data__workers=2),
        keys("Plain", **MEASURED),
    ]
    results = ranks.train_each(size, [*cases, keys("Plain", task__augment=True)])
    assert [result.column("loss") for result in results] == [listed[0]] * len(cases) + [listed[1]]


def test_augmentation_depends_on_the_sample_and_the_epoch_alone(listed):
    more = [{}, {"data.workers": 2, "accumulation.steps": 2}, MEASURED, {"task.kind": "mix"}]
    frozen = keys("list", task__augment=True, task__size=7, optimizer__lr=0)
    *results, epochs = ranks.train_each(3, [*(keys("list", task__augment=True) | each for each in more), frozen])
    assert [(result.column("loss"), result.warnings) for result in results] == [(listed[1], [])] * len(more)
    assert len(set(epochs.column("loss"))) == 8


def test_a_resume_goes_on_from_the_right_sample_and_by_the_streams_own_state(listed, tmp_path):
    cases = {"Plain": {}, "Resumable": {"data.workers": 1}, "Lagging": {}}
    runs = [(tmp_path / kind, keys(kind, task__augment=True) | more) for kind, more in cases.items()]
    go_each(3, [(folder, each | {"train.steps": 3}) for folder, each in runs])
    go_each(1, [(folder, each | {"task.notes": f"{folder}.txt"}) for folder, each in runs])
    assert [losses(folder) for folder, _ in runs] == [listed[1]] * 3
    passes = [Path(f"{folder}.txt").read_text().split() for folder, _ in runs]
    assert passes == [["0"], ["0", "21"], ["0", "20", "0"]]
    assert "first 21 samples again" in log(tmp_path / "Plain") and "again" not in log(tmp_path / "Resumable")
    assert "does not lead to the sample that came next" in log(tmp_path / "Lagging")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Plain", "Resumable"])
def test_so_it_does_after_a_kill(listed, tmp_path, kind):
    line = [f"{key}={value}" for key, value in keys(kind, batch__size=7, checkpoint__every=2, device="cpu").items()]
    line, root = ["train", *line, f"run.dir={tmp_path}"], Path(__file__).parents[3]
    assert "SIGKILL" in gacc_forked(*line, "task.fatal=50", "launch.nproc=3", cwd=root).err
    assert "resumed" in gacc_forked(*line, cwd=root).out
    assert losses(tmp_path) == listed[0]


def test_a_stream_that_ends_early_saves_and_goes_on_once_it_is_longer(listed, tmp_path):
    short = [
        (tmp_path / kind, keys(kind, task__size=40, data__workers=n)) for n, kind in enumerate(("Plain", "Resumable"))
    ]
    for (folder, _), error in zip(short, go_each(2, short), strict=True):
        assert isinstance(error, BadSample) and names(folder) == ["step-5"]
        assert "ended after 40 samples. That is enough for 5 of the 8 updates, of 7 samples each" in str(error)
    go_each(1, [(folder, each | {"task.size": 56}) for folder, each in short])
    assert [losses(folder) for folder, _ in short] == [listed[0]] * 2


def test_another_stream_is_refused_on_a_resume_and_starts_at_its_first_sample_in_a_branch(tmp_path):
    trunk, frozen = tmp_path / "trunk", keys("Plain", optimizer__lr=0, train__steps=4)
    branch = frozen | {"task.skip": 0, "checkpoint.branch_from": str(trunk)}
    runs = [
        (trunk, frozen | more) for more in ({"train.steps": 2}, {"task.skip": 0}, {"task.skip": 9}, {"task.size": 9})
    ]
    runs += [(tmp_path / "branch", branch | {"train.steps": steps}) for steps in (3, 4)]
    _, first, later, shorter, *_ = go_each(1, [*runs, (tmp_path / "fresh", frozen | {"task.skip": 0})])
    assert "first sample" in str(first) and "after 14 samples, another comes next" in str(later)
    assert "ended after 9 samples. The run has read 14" in str(shorter)
    assert losses(tmp_path / "branch") == losses(tmp_path / "fresh")[:2]


def test_what_cannot_be_a_stream_is_named_at_the_start(tmp_path):
    cases = [
        (keys("Plain", train__steps=None), "is a stream, which has no epochs. Set train.steps"),
        (keys("Plain", eval__per_epoch=2), "which has no epochs. Use eval.every"),
        (keys("Plain", task__size=0), "ended after 0 samples"),
        (keys("divided"), "The ranks differ: the first sample of the stream"),
        (keys("unsendable", data__workers=1), "cannot be sent to loader workers"),
        (keys("loader"), "is a DataLoader"),
        (keys("set"), "in a fixed order"),
    ]
    for error, (_, message) in zip(go_each(2, [(tmp_path, each) for each, _ in cases]), cases, strict=True):
        assert isinstance(error, InputError) and message in str(error)


class Hub(Fitting):
    def dataset(self, split):
        import datasets

        table = datasets.Dataset.from_dict({"index": list(range(60))}).to_iterable_dataset(num_shards=4)
        return table.shuffle(seed=1, buffer_size=self.buffer) if split == "train" else None

    def __init__(self, buffer):
        self.buffer = buffer

    def collate(self, samples, seeds):
        return super().collate([sample(each["index"]) for each in samples], seeds)


@pytest.mark.slow
@pytest.mark.parametrize("buffer", [1, 8])
def test_a_stream_of_the_datasets_library_resumes_exactly_though_its_state_drops_the_shuffle_buffer(tmp_path, buffer):
    own = {"task._target_": f"{__name__}.Hub", "task.buffer": buffer, "train.steps": 8}
    go_each(2, [(tmp_path / "whole", own), (tmp_path / "parts", own | {"train.steps": 3})])
    go(1, tmp_path / "parts", own)
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), rel=1e-5)


@pytest.mark.slow
def test_check_plan_prepare_and_tune_take_a_stream(tmp_path):
    own = keys("Plain", task__size=10**9, task__augment=True, device="cpu") | MEASURED
    line = [f"{key}={value}" for key, value in own.items()] + ["optimizer._target_=torch.optim.NAdam", "ema.decay=0.9"]
    for command in (["check", "sharding.stage=3"], ["plan", "--read-data"], ["prepare"], ["tune", "--budget", 60]):
        result = gacc_forked(*command, *line, cwd=Path(__file__).parents[3])
        assert result.status == 0, result.out + result.err
