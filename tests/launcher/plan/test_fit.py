"""`gacc plan --fit`, and the advice of the plain plan."""

import json
import sys

import pytest

from gacc.launcher.config import savings
from gacc.launcher.plan import hardware
from gacc.launcher.plan.planner import Planner
from gacc.launcher.plan.predict import predict
from gacc.launcher.plan.search import Search, by_time
from tests.cli import gacc_forked, gacc_here
from tests.ranks import configure

MICRO = "accumulation.micro_batch"
RECOMPUTE = "activation_checkpointing"

OWN = '''
import torch
from torch import nn


class Deep:
    """128 MiB of weights in fp32. A sample's activations are 36 MiB."""

    def __init__(self, extra=None):
        self.extra = extra
        self.keyed_dropout = extra != "unkeyed"

    def model(self):
        extra = {
            "norm": lambda: nn.BatchNorm1d(512),
            "dropout": lambda: nn.Dropout(0.1),
            "unkeyed": lambda: nn.Dropout(0.1),
            "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(1024, 1024)),
            "alpha": lambda: nn.AlphaDropout(0.1),
        }.get(self.extra, nn.Identity)
        first = (lambda: nn.ReLU(inplace=True)) if self.extra == "in_place" else nn.Identity
        blocks = [
            nn.Sequential(first(), nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024), extra()) for _ in range(4)
        ]
        return nn.Sequential(*blocks)

    def initialise(self, name, shape):
        return 0.0

    def blocks(self, model):
        return list(model)

    def outline(self, samples):
        return self.model(), {"x": torch.zeros(samples, 512, 1024)}

    def loss(self, model, batch):
        x = batch["x"] + torch.randn_like(batch["x"]) if self.extra == "noise" else batch["x"].clone()
        return model(x).sum()

    def tokens(self, batch):
        return 512 * len(batch["x"])

    def flops_per_token(self, model):
        return 6 * 2**25

    def dataset(self, *_):
        raise AssertionError("the data was read")

    collate = count = dataset
'''
DEEP = ["task._target_=deep_task.Deep", "batch.size=16"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "deep_task.py").write_text(OWN)
    yield
    sys.modules.pop("deep_task", None)


def plan(*words, status=0):
    result = gacc_here("plan", *words, "--json")
    assert result.status == status, result.err
    return json.loads(result.out)


def fitted(*words):
    """The overrides of `--fit`, once a plain plan with them has given the same figures."""
    found = plan(*words, "--fit")
    fit = found.pop("fit")
    assert found["fits"] and fit["fits"]
    assert found == plan(*words, *fit["overrides"])
    return dict(word.split("=") for word in fit["overrides"])


def remedies(*words):
    found = plan(*words, "--fit", status=1)
    assert (found["fits"], found["fit"]["fits"], found["fit"]["overrides"]) == (False, False, None)
    return {remedy["text"]: remedy["overrides"] for remedy in found["fit"]["remedies"]}


def test_the_overrides_are_the_last_line_and_fit():
    out = gacc_here("plan", *DEEP, "--gpu", "900MB", "--fit").out
    assert out.splitlines()[-1] == f"{MICRO}=4"
    assert [line.split()[-1] for line in out.splitlines() if line.startswith("fits")] == ["yes"]


@pytest.mark.slow
def test_a_config_that_fits_needs_no_overrides():
    assert fitted(*DEEP, "--gpu", "80GB") == {}


@pytest.mark.slow
@pytest.mark.parametrize("mib", [240, 500])
def test_the_pruned_search_finds_what_planning_every_layout_would(mib):
    config = configure({"task._target_": "deep_task.Deep", "batch.size": 8, "launch.nproc": 2, "device": "cuda"})
    assumed = hardware.assume(config.override({"precision": "bf16"}), hardware.Gpu("small", mib << 20))
    planner = Planner(config, assumed, read_data=False)
    search = Search(planner, config, assumed, frozenset())
    found = search.fastest()
    layouts = by_time(config, search.job())
    assert found == next(x for x in layouts if planner.stage(config.override(x), assumed).memory.total <= assumed.limit)
    fresh = predict(config.override(found), assumed)
    assert found and fresh.stages[fresh.zero_stage] == planner.stage(config.override(found), assumed)
    times = [savings.slowdown(config.override(layout), search.job()) for layout in layouts[1:]]
    assert times == sorted(times)


@pytest.mark.slow
def test_keys_on_the_command_line_or_in_a_recipe_of_ones_own_stay(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe" / "mine.yaml").write_text("# @package _global_\naccumulation:\n  micro_batch: 8\n")
    line = [*DEEP, "--gpu", "900MB"]
    assert fitted(*line, "--config-dir", ".", "+recipe=mine") == {RECOMPUTE: "true"}
    assert fitted(*line, f"{MICRO}=8", f"{RECOMPUTE}=false") == {"offload.optimizer": "true"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "stays"),
    [("dropout", False), ("norm", True), ("unkeyed", True), ("alpha", True), ("noise", True), ("spectral", True)],
)
def test_the_micro_batch_stays_where_it_changes_the_result(extra, stays):
    found = plan(*DEEP, f"task.extra={extra}", "--gpu", "900MB", "--fit")
    assert (found["batch"]["largest_micro_batch"] == 16) == stays


@pytest.mark.slow
def test_the_micro_batch_stays_if_each_rank_clips_its_own_gradient():
    assert MICRO not in fitted(*DEEP, "clip.max_norm=1", "clip.after_reduce=false", "--gpu", "900MB")


@pytest.mark.slow
def test_attention_dropout_on_a_gpu_keeps_the_micro_batch_unless_it_is_keyed():
    line = ["+recipe=gpt", "model.layers=1", "model.dropout=0.1", "data.seq_len=512", "--gpu", "24MB"]
    assert any("deterministic=true" in text for text in remedies(*line))
    assert MICRO in fitted(*line, "deterministic=true")


@pytest.mark.slow
def test_a_run_that_goes_on_keeps_the_keys_that_it_was_started_with(tmp_path):
    start = ["+recipe=llama", "model.layers=1", "train.steps=1", "run.dir=run", f"{MICRO}=12"]
    assert gacc_forked("train", *start, cwd=tmp_path).status == 0
    line = ["run.dir=run", "device=cuda"]
    peak = plan(*line, "--gpu", "80GB")["memory_bytes_per_rank"]
    found = fitted(*line, "--gpu", f"{peak / 2**20:.2f}MB")
    assert found and MICRO not in found


@pytest.mark.slow
def test_an_automatic_batch_size_stays():
    found = plan(DEEP[0], "batch.size=auto", "--gpu", "900MB", "--fit")
    assert (found["batch"]["size"], found["batch"]["largest_micro_batch"]) == (16, 4)


@pytest.mark.slow
def test_a_setting_that_the_model_refuses_is_passed_over():
    assert fitted(*DEEP, f"{MICRO}=8", "task.extra=in_place", "--gpu", "900MB") == {"offload.optimizer": "true"}


@pytest.mark.slow
def test_a_pipeline_splits_the_weights_where_the_zero_stage_is_set():
    line = ["+recipe=llama", "model.hidden=1024", "model.layers=2", "launch.nproc=2", "offload.optimizer=false"]
    whole = plan(*line, "sharding.stage=0", "--gpu", "80GB")["memory_bytes_per_rank"]
    line += ["--gpu", f"{0.75 * whole / 2**20:.0f}MB"]
    assert fitted(*line, "sharding.stage=0")["pipeline.stages"] == "2"
    assert "pipeline.stages" not in fitted(*line)


@pytest.mark.slow
def test_if_nothing_fits_each_remedy_does_and_one_gpu_less_does_not():
    line = [*DEEP, "--gpu", "160MB"]
    found = remedies(*line)
    assert ["lora.rank=16", "lora.quantize=nf4"] in found.values()
    (gpus,) = [int(text.split()[0]) for text in found if "GPUs are enough" in text]
    for words in filter(None, found.values()):
        assert plan(*line, *words, "--fit")["fits"]
    assert remedies(*line, f"launch.nproc={gpus - 1}")


@pytest.mark.slow
def test_a_key_of_the_users_that_is_in_the_way_is_named():
    found = remedies(*DEEP, "offload.optimizer=false", "sharding.stage=1", f"{MICRO}=1", "--gpu", "400MB")
    assert found["Only what you set for offload.optimizer is in the way."] == ["offload.optimizer=true"]


@pytest.mark.slow
def test_the_hosts_memory_counts_where_it_is_known():
    line = [*DEEP, "--gpu", "400MB"]
    assert "offload.optimizer" in fitted(*line, "--ram", "2GB")
    assert any("nodes with" in text for text in remedies(*line, "slurm.extra.mem=300"))
    assert "of a node's RAM" in plan(*line, "offload.optimizer=true", f"{MICRO}=1", "--ram", "300MB")["advice"][0]
    assert set(fitted(*DEEP, "device=cpu", "--ram", "800MB")) <= {MICRO, RECOMPUTE}


def test_fit_needs_a_memory_to_fit_in():
    result = gacc_here("plan", *DEEP, "device=cpu", "--fit")
    assert (result.status, "--fit needs the memory" in result.err) == (2, True)


@pytest.mark.slow
def test_the_plain_plan_advises_only_what_is_left_to_try():
    def advice(*words):
        (text,) = plan(*DEEP, *words)["advice"]
        return text

    first = advice("--gpu", "400MB")
    assert all(word in first for word in (f"{MICRO}=1", f"{RECOMPUTE}=true", "offload.optimizer=true", "--fit"))
    assert "sharding" not in first and "pipeline" not in first
    later = advice(f"{MICRO}=1", f"{RECOMPUTE}=true", "--gpu", "400MB")
    assert "offload.optimizer=true" in later and MICRO not in later and RECOMPUTE not in later
    assert MICRO not in advice("task.extra=norm", "--gpu", "400MB")
    assert "lora.quantize=nf4" in advice("lora.rank=4", "--gpu", "50MB")
    assert "lora" not in advice("lora.rank=4", "lora.quantize=nf4", "--gpu", "10MB")


@pytest.mark.slow
def test_one_rank_has_one_column_and_offloaded_memory_is_counted():
    line = [*DEEP, "--gpu", "80GB", "offload.optimizer=true", "offload.activations=true"]
    rows = {row[:21].strip(): row[21:].split() for row in gacc_here("plan", *line).out.splitlines()}
    assert len(rows["peak memory of a rank"]) == len(rows["offloaded, in both"]) == 2
    found = plan(*line, "launch.nproc=2")
    assert found["offloaded_bytes_per_node"] == 2 * found["offloaded_bytes_per_rank"] > 12 * found["parameters"]
    assert min(found["host_bytes_per_node"].values()) > found["offloaded_bytes_per_node"]


@pytest.mark.slow
def test_each_saving_lengthens_the_duration():
    def duration(*words):
        return plan(*DEEP, "train.steps=10", "--gpu", "h100", *words)["duration"]["seconds"]

    plain = duration()
    assert plain < duration(f"{RECOMPUTE}=selective") < duration(f"{RECOMPUTE}=true")
    assert duration(f"{RECOMPUTE}=true") < duration("offload.activations=true")
    assert duration("offload.optimizer=true") == pytest.approx(plain + 10 * 2**25 / 2e9, rel=0.01)
    assert duration("lora.rank=4") < duration("lora.rank=4", "lora.quantize=nf4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "needs"),
    [
        ("model=llama_8b lora.rank=16 lora.quantize=nf4 --gpu 12GB", f"{RECOMPUTE}=true"),
        ("model=llama_8b --gpu 80GB", "offload.optimizer=true"),
        ("model=llama_70b lora.rank=16 lora.quantize=nf4 --gpu 48GB", "offload.activations=true"),
    ],
)
def test_large_llamas_fit_one_gpu(line, needs):
    llama = "+recipe=llama data.tokenizer=null data.vocab_size=128256 data.seq_len=4096"
    found = plan(*llama.split(), *line.split(), "--fit")
    assert found["fits"] and needs in found["fit"]["overrides"]


@pytest.mark.slow
def test_the_whole_8b_fits_a_node_at_a_million_tokens(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**20}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "tie_word_embeddings": False, **sizes}))
    job = [
        "+recipe=llama",
        f"model.pretrained={tmp_path}",
        "model.init=random",
        f"data.seq_len={2**20}",
        "batch.size=1",
    ]
    found = plan(*job, "slurm.gpus_per_node=8", "--gpu", "h100", "--fit")
    assert found["fits"] and found["parameters"] > 8e9
    assert "parallel.context=8" in found["fit"]["overrides"]
