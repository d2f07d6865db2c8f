"""`model.pretrained=ADAPTER`, against `peft`."""

import json
import shutil

import pytest

from gacc.launcher.errors import InputError
from gacc.launcher.training.evaluation import score
from gacc.launcher.training.run import train
from tests.cli import gacc_here, metrics
from tests.launcher.checkpoint.runs import ALONE
from tests.ranks import on_ranks
from tests.recipes.data.chat.styles import TEMPLATES, write_tokenizer
from tests.recipes.hub.adapters import config_of, held_out_loss, write_adapter
from tests.recipes.samples import edit_json
from tests.recipes.sft.jobs import write

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RUN = ["batch.size=4", "optimizer.lr=0.01", "ops.backend=torch"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    """The last norm and three rows of the embedding train too. Also `peft`'s held-out loss."""
    folder = tmp_path_factory.mktemp("adapter")
    settings = {"use_rslora": True, "modules_to_save": ["norm"], "trainable_token_indices": [7, 3, 20]}
    return folder, held_out_loss(write_adapter(base, folder, lora_dropout=0.1, **settings), base)


def eval_loss(config, world=ALONE):
    return score(config, world).scores["eval_loss"]


def test_a_run_goes_on_from_an_adapter_and_outlives_its_folder(base, adapter, tmp_path):
    start = shutil.copytree(adapter[0], tmp_path / "start")
    config = config_of(base, start)
    assert (config.lora.rank, config.lora.alpha, config.lora.rslora, config.optimizer.lr) == (2, 5, True, 2e-4)
    assert eval_loss(config) == pytest.approx(adapter[1], abs=1e-5)

    run = tmp_path / "run"
    train(config_of(base, start, *RUN, f"run.dir={run}", "train.steps=1"), ALONE)
    shutil.rmtree(start)
    trained = train(config_of(base, start, *RUN, f"run.dir={run}", "train.steps=2"), ALONE).scores["eval_loss"]
    assert trained < adapter[1] - 1e-3

    assert gacc_here("export", run, tmp_path / "merged").status == 0
    assert gacc_here("export", run, tmp_path / "next", "--adapter").status == 0
    assert json.loads((tmp_path / "next/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for model in merged, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "next"):
        assert held_out_loss(model, base) == pytest.approx(trained, abs=1e-5)


@pytest.mark.slow
def test_an_adapter_brings_its_own_untied_head_and_its_template(base, tmp_path):
    start = tmp_path / "start"
    model = write_adapter(base, start, modules_to_save=["lm_head"])
    write_tokenizer(start, "Hello. " + TEMPLATES["chatml"])
    expected = held_out_loss(model, base, tokenizer=start)
    assert abs(expected - held_out_loss(model, base)) > 1e-3
    assert eval_loss(config_of(base, start)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "line", "problem"),
    [
        ({"use_dora": True}, "seed=0", r"use_dora=true \(DoRA\)"),
        ({"rank_pattern": {"q_proj": 4}}, "seed=0", "rank_pattern"),
        ({"bias": "all"}, "seed=0", 'bias="all"'),
        ({"peft_type": "IA3"}, "seed=0", "another method than LoRA"),
        ({"init_lora_weights": "pissa"}, "seed=0", "changes the base's weights"),
        ({"base_model_name_or_path": "/no/such/base"}, "seed=0", "/no/such/base, is not there"),
        ({}, "lora.rank=4", "has lora.rank=2, and this sets 4"),
        ({}, "lora.rank=null", "this sets null"),
        ({}, "lora.targets=[q_proj]", "lora.targets adapts model.layers.0.self_attn.v_proj"),
        ({"r": 3}, "seed=0", r"has the shape \[2, 24\]"),
        ({"target_modules": ["q_proj", "v_proj", "o_proj"]}, "seed=0", "have no model.layers.0.self_attn.o_proj"),
    ],
)
def test_what_gacc_would_compute_otherwise_is_refused(base, adapter, tmp_path, changes, line, problem):
    start = shutil.copytree(adapter[0], tmp_path / "start")
    edit_json(start / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=problem):
        eval_loss(config_of(base, start, line))


def _scores(_, world, configs):
    return [eval_loss(config, world) for config in configs]


@pytest.mark.slow
def test_every_layout_starts_from_the_same_adapter(base, adapter):
    layouts = ["sharding.stage=3", "pipeline.stages=2", "parallel.tensor=2"]
    configs = [config_of(base, adapter[0], layout, f"data.tokenizer={base}/words") for layout in layouts]
    assert on_ranks(2, _scores, {}, configs)[0] == pytest.approx([adapter[1]] * 3, abs=1e-5)


@pytest.mark.slow
def test_stacked_experts_get_their_adapters_through_transformers(tmp_path):
    base = write(tmp_path / "base", "qwen3_moe")
    model = write_adapter(base, tmp_path / "start", target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    assert eval_loss(config_of(base, tmp_path / "start")) == pytest.approx(held_out_loss(model, base), abs=1e-5)


@pytest.mark.slow
def test_the_adapter_is_dpos_reference_also_once_its_folder_is_gone(base, adapter, tmp_path):
    pairs = [{"prompt": "red " * count, "chosen": "blue bird", "rejected": "fox"} for count in range(1, 13)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    start = shutil.copytree(adapter[0], tmp_path / "start")
    lines = [*RUN, f"data.path={tmp_path}/pairs.jsonl", "data.eval_path=null", "schedule=constant"]

    def losses(run, *lengths):
        for steps in lengths:
            train(config_of(base, start, *lines, f"run.dir={run}", f"train.steps={steps}", recipe="dpo"), ALONE)
            if len(lengths) > 1:
                shutil.rmtree(start, ignore_errors=True)
        return [row["loss"] for row in metrics(run) if row["kind"] == "train"]

    unbroken = losses(tmp_path / "unbroken", 2)
    assert unbroken[0] == pytest.approx(0.693147, abs=1e-5)  # The model is its own reference.
    assert losses(tmp_path / "resumed", 1, 2) == pytest.approx(unbroken, abs=1e-6)
