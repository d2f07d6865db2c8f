"""`schedule.warmup_ratio`, `eval.per_epoch` and `lora.rslora`, in runs."""

import json
import shutil
from pathlib import Path

import pytest

from gacc.launcher.assembly.instantiate import make_model
from gacc.launcher.assembly.schedule import fit_schedule
from gacc.launcher.config.schema import Lora
from gacc.launcher.errors import InputError
from gacc.launcher.model import lora
from gacc.launcher.training.run import train
from tests.launcher.checkpoint.runs import ALONE, rows
from tests.ranks import CHOICES, configure
from tests.toys import Awkward

RSLORA = {"lora.rank": 4, "lora.alpha": 6, "lora.rslora": True, "optimizer": "sgd", "optimizer.lr": 0.3}


def run_in(folder, keys):
    train(configure({"run.dir": str(folder), "device": "cpu", "ops.backend": "torch"} | keys), ALONE)
    return rows(folder)


def field(found, kind, name):
    return [row[name] for row in found if row["kind"] == kind]


@pytest.mark.parametrize("schedule", CHOICES["schedule"])
def test_a_warmup_ratio_is_rounded_up(schedule):
    config = configure({"schedule": schedule, "schedule.warmup_ratio": 0.03})
    assert [fit_schedule(config, steps).schedule.warmup_steps for steps in (10, 100, 101)] == [1, 3, 4]


def test_a_longer_run_keeps_its_warmup_and_evaluates_as_its_epochs_end(tmp_path):
    keys = {"schedule.warmup_ratio": 0.5, "optimizer.lr": 0.002, "eval.per_epoch": 2, "task.held_out": 2}
    keys |= {"task.size": 21, "batch.size": 4}
    run_in(tmp_path, keys | {"train.steps": 3})
    found = run_in(tmp_path, keys | {"train.steps": 12})
    assert field(found, "train", "lr") == [0.001] + [0.002] * 11
    assert field(found, "eval", "step") == [3, 6, 8, 11, 12]  # The first to reach 10.5, 21, 31.5 and 42 samples.


def test_rslora_scales_by_the_root_of_the_rank():
    model = make_model(Awkward(), 0, Lora(rank=4, alpha=6, rslora=True))
    assert {layer.lora_scale for layer in lora.adapted_layers(model).values()} == {3.0}


def test_a_checkpoint_of_format_7_resumes_only_with_rslora(tmp_path):
    """The fixture has two updates of a run. It stands for users' runs: never make it anew."""
    run = shutil.copytree(Path(__file__).parents[1] / "checkpoint/format-7", tmp_path / "run")
    with pytest.raises(InputError, match=r"is for lora\.rslora=true"):
        run_in(run, RSLORA | {"lora.rslora": False})
    assert field(run_in(run, RSLORA), "train", "loss") == pytest.approx(
        [4.564778, 4.353115, 3.764588, 3.317118], abs=1e-5
    )
    assert json.loads((run / "checkpoints/step-4/manifest.json").read_text())["format"] == 7
