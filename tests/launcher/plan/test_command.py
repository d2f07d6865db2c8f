"""`gacc plan`, and its summary in `gacc submit`."""

import json
import sys

import pytest

from tests.cli import gacc, gacc_here, line_recipe

SMALL = ["+recipe=gpt", "model.layers=2", "model.hidden=32"]
CLUSTER = ["slurm.nodes=2", "slurm.gpus_per_node=4"]

OWN = '''
import os, signal
import torch
from torch import nn


class Wide:
    """Four terabytes of weights, half of them frozen, and a tied pair."""

    def __init__(self, trouble=None):
        self.trouble = trouble

    def model(self):
        print("chatter")
        if self.trouble == "values":
            torch.ones(1).item()
        if self.trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        model = nn.Sequential(*(nn.Linear(2**19, 2**20, bias=False) for _ in range(3)))
        model[1].weight = model[0].weight
        model[2].requires_grad_(False)
        return model

    def dataset(self, split):
        raise AssertionError("the data was read")

    collate = count = dataset

    def loss(self, model, batch):
        return model[0](batch["x"]).sum() * (batch["x"].sum().item() > 0 if self.trouble == "loss" else 1)


class Outlined(Wide):
    def outline(self, samples):
        return self.model(), {"x": torch.zeros(samples, 2**19)}


class Deferred(Wide):
    def initialise(self, name, shape):
        return 0.0


class Timed:
    """A sample is 10 tokens, and 0.4 seconds of a GPU of 100 TFLOP/s."""

    def model(self):
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def dataset(self, split):
        return range(24)

    def collate(self, samples, seeds):
        return {"x": torch.ones(len(samples), 2)}

    def count(self, batch):
        return len(batch["x"])

    def loss(self, model, batch):
        return model(batch["x"]).sum()

    def outline(self, samples):
        return self.model(), self.collate(range(samples), None)

    def tokens(self, batch):
        return 10 * len(batch["x"])

    def flops_per_token(self, model):
        return 4e12


class Padded(Timed):
    def tokens(self, batch):
        return int(batch["x"].sum())
'''


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wide_task.py").write_text(OWN)
    yield
    sys.modules.pop("wide_task", None)


def plan(*words):
    result = gacc_here("plan", *words, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_a_plan_for_gpus_takes_their_defaults_and_touches_no_file(tmp_path):
    found = plan(*SMALL, *CLUSTER, "batch.size=256", "sharding.stage=2", "data.path=absent.txt", "run.dir=run")
    assert (found["ranks"], found["device"], found["precision"]) == (8, "cuda", "bf16")
    assert found["batch"] == {"size": 256, "data_ranks": 8, "micro_batches": 2, "largest_micro_batch": 16}
    stages = found["stages"]
    assert found["wire_bytes_per_step"] == stages["2"]["wire_bytes_per_step"] > stages["1"]["wire_bytes_per_step"]
    assert found["memory_bytes_per_rank"] == sum(stages["2"]["memory_bytes"].values())
    assert stages["1"]["memory_bytes"]["buffers"] == 0  # NCCL reduces in place.
    assert not (tmp_path / "run").exists()


def test_a_gpu_keeps_no_attention_matrix_for_dropout():
    def activations(device):
        line = ("model.dropout=0.1", "data.seq_len=1024", "precision=fp32", f"device={device}")
        return plan(*SMALL, *line)["memory_bytes"]["activations"]

    assert activations("cuda") < 12 * 4 * 1024**2 * 4 < activations("cpu")


def test_the_plan_says_when_attention_draws_its_own_masks():
    def line(*keys):
        out = gacc_here("plan", *SMALL, "model.dropout=0.1", *keys).out
        return next(line for line in out.splitlines() if line.startswith("dropout"))

    assert line("device=cuda").endswith("draws its own, which change with the layout, unless deterministic=true")
    assert line("device=cuda", "deterministic=true").endswith("masks keyed by the sample")
    assert line("device=cpu").endswith("masks keyed by the sample")


def test_frozen_and_tied_weights_of_a_model_that_no_machine_holds():
    found = plan("task._target_=wide_task.Wide", "device=cpu", "launch.nproc=4")
    matrix = 4 * 2**39
    assert found["parameters"] == 2**39
    memory = found["memory_bytes"]
    assert (memory["weights"], memory["gradients"], memory["optimizer"]) == (2 * matrix, matrix, matrix // 2)
    assert found["checkpoint_bytes"] == 4 * matrix
    assert found["wire_bytes_per_step"] == pytest.approx(2 * 3 * matrix)
    assert not found["activations_counted"]
    assert "outline(samples)" in found["notes"][0]


def test_an_outline_gives_activations_unless_its_loss_reads_values():
    line = ("task._target_=wide_task.Outlined", "device=cpu", "batch.size=2")
    assert plan(*line)["memory_bytes"]["activations"] >= 2 * 4 * (2**19 + 2**20)
    assert "no values" in plan(*line, "task.trouble=loss")["notes"][0]


def test_data_is_read_only_when_asked(tmp_path):
    _, *line = line_recipe(tmp_path)
    assert "not counted" in gacc_here("plan", *line).out
    assert plan(*line, "--read-data")["activations_counted"]


def test_the_demo_vocabulary_is_the_one_that_training_gets():
    line = ("+recipe=bert", "model.layers=1", "device=cpu")
    unread = plan(*line, "data.path=absent.txt")
    assert plan(*line)["parameters"] == plan(*line, "--read-data")["parameters"] < unread["parameters"]
    assert "largest size" in unread["notes"][0]


def test_which_stages_fit():
    line = ("task._target_=wide_task.Wide", "launch.nproc=4", "sharding.stage=0", "--gpu", "9TB")
    fits = [stage["fits"] for stage in plan(*line)["stages"].values()]
    assert fits == [False, True, True, True]
    assert "Use sharding.stage=1." in gacc_here("plan", *line).out


@pytest.mark.slow
def test_kept_weights_cost_stage_3_memory_and_save_it_traffic():
    line = (*SMALL, "launch.nproc=4", "sharding.stage=3", "batch.size=16", "accumulation.steps=4")
    freeing, keeping = (plan(*line, f"sharding.keep_gathered={keep}") for keep in ("none", "update"))
    assert keeping["memory_bytes"]["buffers"] > freeing["memory_bytes"]["buffers"]
    assert keeping["wire_bytes_per_step"] < freeing["wire_bytes_per_step"]
    assert keeping["stages"]["2"] == freeing["stages"]["2"]
    assert keeping["lines"]["sharding"].endswith("weights stay gathered until the update ends")


def test_a_pipeline_has_every_stage_and_clipping_on_each_rank_has_two():
    out = gacc_here("plan", *SMALL, *CLUSTER, "pipeline.stages=2", "--gpu", "V100-16").out
    assert "No stage" not in out and " blocks" in out
    assert "No stage 2" in gacc_here("plan", *SMALL, *CLUSTER, "clip.after_reduce=false").out
    assert "cuda, fp16" in out


def test_the_host_memory_of_a_node():
    matrix, chunk, line = 4 * 2**39, 2**22, ("slurm.nodes=2", "slurm.gpus_per_node=4")
    whole = plan("task._target_=wide_task.Wide", *line)
    assert whole["host_bytes_per_node"] == {"start": 4 * 2 * matrix, "save": whole["checkpoint_bytes"] // 2 + 4 * chunk}
    assert whole["builds_whole_model"] and "`initialise(name, shape)`" in whole["notes"][1]
    assert "under 8.00 TiB of host memory" in whole["notes"][2]

    bounded = plan("task._target_=wide_task.Deferred", *line, "checkpoint.staging_mb=1024")
    assert bounded["host_bytes_per_node"] == {"start": 4 * 2**25, "save": 4 * (2**30 + chunk)}
    assert bounded["notes"][1].startswith("In a save, training waits while each rank writes 1.00 TiB")

    for stage in plan("task._target_=wide_task.Deferred", "device=cpu", "launch.nproc=4")["stages"].values():
        state = sum(stage["memory_bytes"][row] for row in ("weights", "gradients", "optimizer"))
        save = stage["memory_bytes_per_rank"] + 2**26 + chunk
        assert stage["host_bytes_per_node"] == {"start": 4 * (state + 2**25), "save": 4 * save}


TIMED = "task._target_=wide_task.Timed slurm.gpus_per_node=4 batch.size=8"


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("train.steps=30 --tflops 100", 60),
        ("train.steps=30 --tflops 100 --mfu 20%", 120),
        ("train.steps=30 --tflops 100 activation_checkpointing=true", 80),
        ("train.steps=30 --tflops 100 activation_checkpointing=true --mfu 0.4", 60),
        ("train.steps=30 --tflops 100 batch.size=1", 30),
        ("train.steps=30 --gpu a100-40", 60 / 3.12),
        ("train.steps=30 --gpu 80GB slurm.gpus_per_node=h100_pcie:4", 60 / 7.56),
        ("train.epochs=2 --tflops 100 --read-data", 12),
    ],
)
def test_the_duration(line, seconds):
    found = plan(*f"{TIMED} {line}".split())["duration"]
    assert (found["seconds"], found["gpu_hours"]) == pytest.approx((seconds, 4 * seconds / 3600))


@pytest.mark.parametrize(
    ("line", "needs"),
    [
        ("--gpu 80GB", "--gpu NAME or --tflops; the number of updates, from train.steps or --read-data"),
        ("train.steps=1 --gpu h100 precision=fp32", "the speed in fp32"),
        ("train.steps=1 --gpu h100 task._target_=wide_task.Wide", "tokens(batch) and flops_per_token(model)"),
        ("train.steps=1 --gpu h100 task._target_=wide_task.Padded", "lengths, from --read-data"),
        ("device=cpu", "a GPU"),
    ],
)
def test_a_duration_is_never_guessed(line, needs):
    found = plan(*f"{TIMED} {line}".split())
    assert (found["duration"], needs in found["duration_unknown"]) == (None, True), found["duration_unknown"]


def test_a_pipeline_s_idle_time_counts_and_a_run_longer_than_its_job_is_pointed_out():
    line = [*SMALL, *CLUSTER, "pipeline.stages=2", "train.steps=1000", "slurm.time=1", "--tflops", "0.001"]
    out = gacc_here("plan", *line).out
    assert "MFU of 20% (40%, less the pipeline's idle time) of 0.001 TFLOP/s" in out
    assert "longer than slurm.time" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["task._target_=wide_task.Wide", "task.trouble=values"], "does not work without memory"),
        ([*SMALL, "--gpu", "big"], "--gpu cannot be 'big'"),
        ([*SMALL, "--mfu", "40"], "--mfu cannot be '40'"),
        ([*SMALL, "--tflops", "nan"], "--tflops cannot be"),
        ([*SMALL, "--mfu", "0.3", "device=cpu"], "this plan is for CPUs"),
        ([*SMALL, "--gpu", "0GB"], "--gpu cannot be"),
        ([*SMALL, "--gpu", "h100", "device=cpu"], "device=cpu"),
        ([*SMALL, "--gpu", "t4", "precision=bf16"], "has no bf16"),
        ([*SMALL, *CLUSTER, "sharding.group_size=3"], "does not divide"),
        ([*SMALL, *CLUSTER, "launch.nproc=8"], "Leave launch.nproc out"),
        ([*SMALL, "-m", "seed=1,2"], "takes one config"),
    ],
)
def test_bad_input_is_refused(words, message):
    result = gacc_here("plan", *words)
    assert (result.status, result.out, message in result.err) == (2, "", True), result.err


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ([*SMALL, *CLUSTER, "--gpu", "h100"], "fits h100"),
        ([*TIMED.split(), "train.steps=3", "--mfu", ".25", "--tflops", "7"], "25% (--mfu) of 7 TFLOP/s"),
        (["task._target_=wide_task.Wide", "task.trouble=values"], "no plan for this job: The task's model()"),
        (["task._target_=wide_task.Wide", "task.trouble=die"], "no plan for this job: its process died"),
    ],
)
def test_submit_shows_the_plan_or_why_not_and_goes_on(words, text):
    result = gacc_here("submit", *words, "--dry-run")
    assert (result.status, result.out.startswith("#!/bin/bash"), text in result.err) == (0, True, True), result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "parameters"),
    [
        ("+recipe=bert model=bert_large data.vocab_size=30522 data.seq_len=512", 335_174_458),
        ("+recipe=gpt2_124m model=gpt2_xl data.tokenizer=null data.vocab_size=50257", 1_557_611_200),
    ],
)
def test_large_models_on_1024_ranks_take_under_2_gb(tmp_path, line, parameters):
    script = """
import sys
from pathlib import Path
from gacc.launcher.commands.main import main
assert main(sys.argv[1:]) == 0
peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
assert int(peak.split()[1]) < 2e6, peak
"""
    words = f"plan {line} batch.size=8192 slurm.nodes=128 slurm.gpus_per_node=8 --json".split()
    result = gacc(*words, cwd=tmp_path, command=[sys.executable, "-c", script])
    assert result.status == 0, result.err
    found = json.loads(result.out)
    assert (found["ranks"], found["parameters"], found["activations_counted"]) == (1024, parameters, True)
