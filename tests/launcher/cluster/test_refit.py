"""Whole jobs that run out of memory. `test_refit_choices.py` has the choice of the next layout."""

import sys

import pytest

from gacc.launcher.config import unset
from tests.cli import gacc, gacc_forked, read_config
from tests.hungry import assert_same_curve, recipe, times_run_out

pytestmark = pytest.mark.slow

TWO = "launch.nproc=2"


def train(folder, *overrides):
    return gacc_forked("train", *recipe(folder), "run.dir=run", *overrides, cwd=folder)


def saved(folder):
    return read_config(folder / "run/config.yaml")


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """From some overrides to the folder of a run that never ran out."""
    runs = {}

    def run_of(*overrides):
        if overrides not in runs:
            folder = tmp_path_factory.mktemp("calm")
            assert train(folder, *overrides).status == 0
            runs[overrides] = folder / "run"
        return runs[overrides]

    return run_of


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (f"{TWO} task.where=loss", "the start with accumulation.micro_batch=4"),
        (f"{TWO} task.where=backward checkpoint.every=2", "step-2 with accumulation.micro_batch=4"),
        ("task.where=eval checkpoint.every=3", "step-3 with accumulation.micro_batch=8"),
        (f"{TWO} task.where=save", "the start with checkpoint.staging_mb=0"),
        (f"{TWO} task.where=model", "the start with sharding.stage=2"),
        ("task.where=callback checkpoint.every=2", "step-2 with accumulation.micro_batch=8"),
        ("task.where=loss accumulation.micro_batch=16", "the start with activation_checkpointing=selective"),
    ],
)
def test_a_job_that_runs_out_once_has_the_curve_of_one_that_never_did(tmp_path, calm, overrides, said):
    result = train(tmp_path, *overrides.split())
    assert result.status == 0, result.err
    assert result.err.count("ran out of memory") == 1 and f"going on from {said}\n" in result.err
    assert_same_curve(tmp_path / "run", calm())


def test_the_micro_batch_shrinks_until_it_fits_and_later_starts_keep_it(tmp_path, calm):
    line = [TWO, "sharding.stage=3", "task.where=loss", "task.fits=1", "task.times=99", "checkpoint.every=3"]
    result = train(tmp_path, *line)
    assert result.status == 0, result.err
    assert_same_curve(tmp_path / "run", calm())
    times = times_run_out(tmp_path)

    assert "refitted" in train(tmp_path, *line, "train.steps=7").out
    assert gacc_forked("train", "run.dir=run", "train.steps=8", cwd=tmp_path).status == 0
    assert times_run_out(tmp_path) == times
    assert saved(tmp_path).accumulation.micro_batch == 1 and unset.pinned(saved(tmp_path)) == {"sharding.stage"}

    own = ["accumulation.micro_batch=2", "task.where=null", "train.steps=9"]
    assert gacc_forked("train", "run.dir=run", *own, cwd=tmp_path).status == 0
    assert saved(tmp_path).accumulation.micro_batch == 2


@pytest.mark.parametrize(
    "lines",
    [
        "MODEL = nn.Linear(1, 1)\nmodel = lambda: MODEL",
        "RANDOM = random.Random(0)\nHungry.dataset = lambda *_: [RANDOM.random() for _ in range(24)]",
    ],
    ids=["model", "generator"],
)
def test_a_lone_rank_starts_again_with_unused_globals(tmp_path, lines):
    line = recipe(tmp_path)
    with (tmp_path / "mine/hungry_task.py").open("a") as file:
        file.write(f"torch.manual_seed(0)\nmodel = lambda: nn.Linear(1, 1)\n{lines}\n")
        file.write(
            "Hungry.blocks = lambda *_: []\nHungry.model = lambda self: setattr(Clock, 'task', self) or model()\n"
        )
    for more in (["run.dir=calm"], ["run.dir=run", "task.where=loss"]):
        result = gacc_forked("train", *line, *more, cwd=tmp_path)
        assert result.status == 0, result.err
    assert times_run_out(tmp_path) == 1
    assert_same_curve(tmp_path / "run", tmp_path / "calm")


def test_a_real_limit_on_memory(tmp_path, calm):
    for ranks in (1, 2):
        result = train(tmp_path, f"launch.nproc={ranks}", f"task.ballast={2**30}", f"run.dir={ranks}")
        assert result.status == 0 and "can't allocate memory" in result.err, result.err
        assert read_config(tmp_path / f"{ranks}/config.yaml").accumulation.micro_batch == 2
        assert_same_curve(tmp_path / str(ranks), calm())


@pytest.mark.parametrize(("quirk", "ranks"), [("batch_norm", 1), ("noise", 2), ("in_batch", 1)])
def test_a_micro_batch_that_would_change_the_result_gives_way_to_the_next_step(tmp_path, calm, quirk, ranks):
    job = [f"launch.nproc={ranks}", f"task.quirk={quirk}"]
    result = train(tmp_path, *job, "task.where=loss")
    assert result.status == 0, result.err
    assert saved(tmp_path).accumulation.micro_batch == "auto"
    assert ("does not suit" in result.err) == (quirk != "batch_norm")
    assert_same_curve(tmp_path / "run", calm(*job))


@pytest.mark.parametrize(
    ("quirk", "why"),
    [("buffer", "each run of a block changes 1.seen"), ("python_noise", "runs twice"), ("in_place", "in place")],
)
def test_blocks_with_side_effects_are_not_recomputed(tmp_path, quirk, why):
    result = train(tmp_path, f"task.quirk={quirk}", "task.where=loss", "accumulation.steps=1")
    assert result.status == 1 and why in result.err.rpartition("no thriftier layout left")[2], result.err
    assert saved(tmp_path).activation_checkpointing is False


def test_with_nothing_left_the_error_says_what_stood_in_the_way(tmp_path):
    always = ["task.where=loss", "task.times=99", "checkpoint.every=3"]
    result = train(tmp_path, TWO, "task.quirk=batch_norm", "sharding.stage=1", *always)
    assert result.status == 1
    for text in ("selective, then activation_checkpointing=true.", "sharding.stage=1", "BatchNorm", "gacc plan --fit"):
        assert text in result.err.rpartition("gacc: error:")[2]
    assert saved(tmp_path).activation_checkpointing is False


def test_it_can_be_turned_off(tmp_path):
    result = train(tmp_path, TWO, "task.where=loss", "launch.refit=false")
    assert result.status == 1 and "OutOfMemoryError" in result.err and "going on" not in result.err


def test_it_uses_up_no_restart(tmp_path):
    (tmp_path / "crash").touch()
    result = train(tmp_path, TWO, "task.where=loss", "launch.max_restarts=1", "checkpoint.every=1")
    assert result.status == 0 and "restart 1 of 1" in result.err, result.err
    assert saved(tmp_path).accumulation.micro_batch == 4


def test_torchruns_own_restart_takes_the_next_layout(tmp_path, calm):
    meet = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/meet", "--rdzv-conf=store_type=file"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", *meet]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "gacc.launcher"]
    line = ["train", *recipe(tmp_path), "run.dir=run", "task.where=loss", "task.fits=4", "task.times=99"]
    result = gacc(*line, cwd=tmp_path, command=command)
    assert result.status == 0 and "next start takes accumulation.micro_batch=4" in result.err, result.err
    assert_same_curve(tmp_path / "run", calm())


def test_train_refits_a_task_object_in_its_callers_process(tmp_path, calm):
    script = (
        "import sys; sys.path.insert(0, 'mine'); from gacc.launcher import train; from hungry_task import Hungry\n"
        "assert train(sys.argv[1:], task=Hungry('loss')).step == 6"
    )
    result = gacc(*recipe(tmp_path), "run.dir=run", cwd=tmp_path, command=[sys.executable, "-c", script])
    assert result.status == 0 and "going on from the start" in result.err, result.err
    assert_same_curve(tmp_path / "run", calm())
