"""Decoder-only classifiers, which no rank builds whole, against `transformers` and `peft` one row at a time."""

import shutil

import pytest
import torch

transformers = pytest.importorskip("transformers")

from gacc.launcher.assembly.instantiate import make_model, make_task  # noqa: E402
from gacc.launcher.model import meta  # noqa: E402
from gacc.recipes.backbones.hf.classifier import HfClassifierBackbone  # noqa: E402
from tests import ranks, sweep  # noqa: E402
from tests.cli import gacc_forked, gacc_here  # noqa: E402
from tests.launcher.checkpoint.runs import go, go_each, rows, saved  # noqa: E402
from tests.recipes import tiny  # noqa: E402
from tests.recipes.samples import WORDS, edit_json, load_export, reviews, write_rows, write_tokenizer  # noqa: E402

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AUTO = transformers.AutoModelForSequenceClassification
LORA = {"lora.rank": 2, "lora.alpha": 6}
IDS = torch.arange(6, 18).view(2, 6)
MLP = transformers.models.llama.modeling_llama.LlamaMLP
MLP_FORWARD = MLP.forward


def keys_of(folder, **model):
    data = {"path": write_rows(folder / "a.jsonl", reviews(16, 0)), "seq_len": 16}
    data["eval_path"] = write_rows(folder / "b.jsonl", reviews(5, 1))
    task = {"task._target_": "gacc.recipes.classify.classifier", "task.data": data}
    run = {"optimizer": "sgd", "optimizer.lr": sweep.RATE, "schedule": "constant", "ops.backend": "torch"}
    run |= {"train.steps": 2, "batch.size": sweep.BATCH, "clip.max_norm": 1.0, "checkpoint.every": 1}
    return task | run | {"task.model": {"pretrained": str(folder), "dropout": 0} | model}


def task_of(keys):
    return make_task(ranks.configure(keys))


def losses(run):
    return [row.get("loss", row.get("eval_loss")) for row in rows(run)]


def first_step_of(run, copy):
    shutil.copytree(run, copy)
    shutil.rmtree(copy / "checkpoints/step-2")
    return copy


@pytest.mark.parametrize(
    ("kind", "init", "is_deferred"),
    [
        ("llama", "pretrained", True),
        ("llama", "random", False),
        pytest.param("xlnet", "pretrained", False, marks=slow),
        pytest.param("roberta", "pretrained", False, marks=slow),
        pytest.param("plbart", "pretrained", False, marks=slow),
    ],
)
def test_only_a_pretrained_decoder_is_described_without_values(tmp_path, kind, init, is_deferred):
    tiny.write(tmp_path, kind, AUTO, "classifier")
    task = task_of(keys_of(tmp_path, init=init))
    assert meta.defers(task) == is_deferred
    with meta.deferring():
        assert {parameter.is_meta for parameter in task.model().parameters()} == {is_deferred}
    assert ("first weights" in task.describe()) != is_deferred


@slow
@pytest.mark.parametrize("stored", ["no head", "a head of another size"])
def test_a_new_head_and_new_tokens_start_alike_on_any_layout(tmp_path, stored):
    auto = transformers.AutoModelForCausalLM if stored == "no head" else AUTO
    config = tiny.config_of("llama", "causal")
    config.update({"num_labels": 3, "pad_token_id": None})
    auto.from_config(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path, added=["<new>"])
    edit_json(tmp_path / "config.json", initializer_range=0.5)
    keys = keys_of(tmp_path)
    write_rows(tmp_path / "a.jsonl", [row | {"text": f"<new> {row['text']}"} for row in reviews(16, 0)])
    model = sweep.filled_by_slices(task_of(keys))
    assert model.score.weight.shape == (2, 32) and 0.35 < model.score.weight.std() < 0.65
    assert len(model.get_input_embeddings().weight) == len(WORDS) + 1 and model.config.pad_token_id == 0
    whole, sharded = ranks.train_each(3, [keys | {"sharding.stage": stage} for stage in (0, 3)])
    torch.testing.assert_close(sharded.weights, whole.weights)
    assert "first weights" not in sharded.summary


@slow
def test_qlora_at_stage_3_is_that_of_peft(tmp_path):
    peft = pytest.importorskip("peft")
    from tests.launcher.model.test_quantised import by_bitsandbytes

    tiny.write(source := tmp_path / "model", "llama", AUTO, "classifier")
    keys = keys_of(source) | LORA
    config = ranks.configure(keys)
    first = make_model(make_task(config), config.seed, config.lora).state_dict()

    def rounded():
        model = AUTO.from_pretrained(source)
        for name, parameter in model.named_parameters():
            if name.endswith("_proj.weight"):
                parameter.data = by_bitsandbytes(parameter.data)
        return model

    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_alpha=6, target_modules="all-linear")
    theirs = peft.get_peft_model(rounded(), settings)
    for name, parameter in theirs.named_parameters():
        if "lora_A" in name:
            parameter.data.copy_(first[name.removeprefix("base_model.model.").replace(".default", "")])
    expected = sweep.plain_losses(theirs, task_of(keys))

    keys |= {"lora.quantize": "nf4", "sharding.stage": 3, "activation_checkpointing": True}
    go(2, run := tmp_path / "run", keys)
    assert losses(run) == pytest.approx(expected, abs=1e-5)
    for name, *flags in ("merged",), ("adapter", "--adapter"):
        assert (done := gacc_here("export", run, run / name, *flags)).status == 0, done.err
    merged, _ = load_export(run / "merged", AUTO.__name__)
    for model in merged, peft.PeftModel.from_pretrained(rounded(), run / "adapter"):
        torch.testing.assert_close(model(input_ids=IDS).logits, theirs(input_ids=IDS).logits, rtol=0, atol=1e-4)


@slow
def test_plan_and_check(tmp_path):
    tiny.write(tmp_path, "llama", transformers.AutoModelForCausalLM, "causal")
    keys = ["+recipe=classify", f"model.pretrained={tmp_path}", "data.seq_len=16", "device=cpu", "ops.backend=torch"]
    keys += [f"data.path={write_rows(tmp_path / 'a.jsonl', reviews(40, 0))}", "batch.size=4"]
    for command in "plan", "check":
        done = gacc_forked(command, *keys, "lora.rank=2", "lora.quantize=nf4", cwd=tmp_path)
        assert done.status == 0, done.out + done.err


def mixing_forward(self, hidden):
    return MLP_FORWARD(self, hidden + hidden.mean(1, keepdim=True))


def read_padding(world):
    MLP.forward = mixing_forward


@slow
def test_a_decoder_that_reads_padding_runs_each_row_alone_or_is_refused(tmp_path, monkeypatch):
    tiny.write(source := tmp_path / "model", "llama", AUTO, "classifier")
    keys = keys_of(source)
    monkeypatch.setattr(MLP, "forward", mixing_forward)
    expected = sweep.plain_losses(AUTO.from_pretrained(source), task_of(keys))
    recomputed = {"activation_checkpointing": True}
    layouts = [{"sharding.stage": stage} for stage in range(3)] + [{"sharding.stage": 2} | recomputed]
    runs = [(tmp_path / str(index), keys | layout) for index, layout in enumerate(layouts)]
    dropping = keys_of(source, dropout=0.2)
    others = [(tmp_path / "dropout", dropping), (tmp_path / "recomputed", dropping | recomputed)]
    for precision in "fp32", "bf16":
        others.append((tmp_path / precision, keys | {"sharding.stage": 3, "precision": precision}))
    *_, in_fp32, in_bf16 = go_each(3, runs + others, read_padding)
    assert "Use sharding.stage=2" in str(in_fp32) and "Use sharding.stage=2" in str(in_bf16)
    for run, _ in runs:
        assert losses(run) == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(saved(tmp_path / "recomputed"), saved(tmp_path / "dropout"))

    go(2, resumed := first_step_of(tmp_path / "0", tmp_path / "resumed"), keys, read_padding)
    torch.testing.assert_close(saved(resumed), saved(tmp_path / "0"))


@slow
def test_rounding_is_not_taken_for_reading_padding(tmp_path):
    runs = []
    for kind in "llama", "mixtral":
        tiny.write(tmp_path / kind, kind, AUTO, "classifier")
        runs.append(keys_of(tmp_path / kind) | {"sharding.stage": 3, "precision": "bf16"})
    assert not any("padding" in result.summary for result in ranks.train_each(2, runs))


def build_whole(world):
    HfClassifierBackbone._why_not_deferred = "the test says so"


@slow
def test_a_run_that_was_built_whole_resumes(tmp_path):
    tiny.write(source := tmp_path / "model", "llama", transformers.AutoModelForCausalLM, "causal")
    runs = [(tmp_path / "full", keys_of(source)), (tmp_path / "lora", keys_of(source) | LORA)]
    go_each(1, runs, build_whole)
    again = [(first_step_of(run, run.with_suffix(".again")), keys | {"sharding.stage": 3}) for run, keys in runs]
    go_each(2, again)
    for (run, _), (resumed, _) in zip(runs, again, strict=True):
        torch.testing.assert_close(saved(resumed), saved(run))
        assert (done := gacc_here("export", run, run / "out")).status == 0, done.err
