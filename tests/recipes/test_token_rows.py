"""LoRA on a base that never learnt the marks of its chat template, against `peft`."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from gacc.launcher.assembly import token_rows
from gacc.launcher.assembly.instantiate import make_model, make_task
from gacc.launcher.assembly.job import build_job
from gacc.launcher.checkpoint import directory
from gacc.launcher.model import unlearnt
from gacc.launcher.training.evaluation import score
from gacc.recipes.hub.headers import read_headers
from gacc.recipes.hub.source import Pretrained
from tests.cli import gacc_forked, gacc_here, metrics
from tests.launcher.checkpoint.runs import ALONE, go, go_each
from tests.launcher.model.test_peft_limits import rewrite_faults
from tests.ranks import configure
from tests.recipes.data.chat.styles import TEMPLATES, assistant, user, write_tokenizer
from tests.recipes.samples import edit_weights, write_rows
from tests.recipes.sft.jobs import LORA, LR, MOMENTUM, SIZE, STEPS, keys_of, their_loss, their_samples, write
from tests.recipes.sft.test_training import die_after_two_checkpoints

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:Found .* adapter keys")

MARKS = [2, 3]
"""<|im_start|> and <|im_end|>, which are among the tokenizer's 13 special tokens."""
TABLES = ("embed_tokens.weight", "wte.weight", "embeddings.weight", "lm_head.weight")


def write_base(folder, kind="qwen3", **settings):
    """A model whose special tokens have 13 equal rows."""

    def equalised(weights):
        for name in weights:
            if name.endswith(TABLES):
                weights[name][:13] = weights[name][0].clone()
        return weights

    edit_weights(write(folder, kind, **settings), equalised)
    return folder


def arguments(folder):
    return ["+recipe=sft", f"model.pretrained={folder}", f"data.path={folder}/train.jsonl", "lora.rank=2", "device=cpu"]


def adapter_of(run):
    return directory.open_path(run, "", ALONE).manifest.lora


def rows_of(path):
    return [json.loads(line) for line in path.open()]


def with_peft(folder, lr_scales):
    """The losses and the model of a plain loop with `trainable_token_indices`."""
    config = configure(keys_of(folder) | LORA)
    first = make_model(make_task(config), config.seed, config.lora).state_dict()
    tables = {name.removesuffix(".weight"): scale for name, scale in lr_scales.items()}
    settings = peft.LoraConfig(
        r=2, lora_alpha=6, target_modules="all-linear", trainable_token_indices=dict.fromkeys(tables, MARKS)
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder).train(), settings)
    groups = []
    for name, parameter in model.base_model.model.named_parameters():
        if "lora_A" in name:
            parameter.data.copy_(first[name.replace(".default", "")])
        if parameter.requires_grad:
            groups.append({"params": [parameter], "lr": LR * tables.get(name.partition(".token_adapter")[0], 1)})
    tokenizer, rows = transformers.PreTrainedTokenizerFast.from_pretrained(folder), rows_of(folder / "train.jsonl")
    optimizer, losses = torch.optim.SGD(groups, LR, MOMENTUM), []
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := their_loss(model, tokenizer, rows[step * SIZE : (step + 1) * SIZE])).backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        losses.append(their_loss(model.eval(), tokenizer, rows_of(folder / "eval.jsonl")).item())
    return losses, their_samples(model, tokenizer, eos_token_id=[1, 3])


def losses_of(run):
    return [row.get("loss", row.get("eval_loss")) for row in metrics(run)]


def samples_of(run):
    return [row["text"] for row in rows_of(run / "samples.jsonl")]


def both_exports(run):
    for name, *flags in ("merged",), ("adapter", "--adapter"):
        assert (done := gacc_here("export", run, run / name, *flags)).status == 0, done.err
    merged = transformers.AutoModelForCausalLM.from_pretrained(run / "merged")
    adapted, ids = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter"), torch.arange(40).view(2, 20)
    ids[:, -1] = merged.config.vocab_size - 1
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged(ids).logits, rtol=0, atol=1e-4)
    return merged, adapted


def test_thirteen_equal_rows_no_longer_hold_the_loss_up(tmp_path):
    """A reply is three tokens and its end, which frozen rows can give no more than a chance of 1 in 13."""
    folder = write_base(tmp_path / "model", hidden_size=64)
    edit_weights(folder, lambda weights: weights | {"model.norm.weight": weights["model.norm.weight"] * 3})
    write_rows(folder / "train.jsonl", [{"messages": [user("a"), assistant("red fox runs")]}] * 2)
    keys = keys_of(folder, eval_path=str(folder / "train.jsonl")) | {"lora.rank": 8, "batch.size": 1}
    keys = {key: value for key, value in keys.items() if key != "optimizer.momentum"}
    keys |= {"optimizer": "adamw", "optimizer.lr": 3e-3, "train.steps": 40, "eval.prompts": ["a"]}
    outcome = go(1, tmp_path / "run", keys)
    assert metrics(tmp_path / "run")[0]["terms"] == 4 and outcome.scores["eval_loss"] < math.log(13) / 4 / 20
    assert samples_of(tmp_path / "run") == ["red fox runs"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "layouts"),
    [
        ("qwen3", {}, [{"sharding.stage": 3}, {"pipeline.stages": 2}]),
        ("qwen3", {"tie_word_embeddings": False}, [{"sharding.stage": 2}, {"pipeline.stages": 2}]),
        ("gemma3_text", {}, [{"sharding.stage": 3, "activation_checkpointing": True}]),
        ("gpt2", {"tie_word_embeddings": False}, [{"sharding.stage": 3}]),
    ],
)
def test_the_rows_train_and_export_as_in_peft(kind, settings, layouts, tmp_path):
    folder = write_base(tmp_path / "model", kind, **settings)
    runs = [(tmp_path / str(index), keys_of(folder) | LORA | layout) for index, layout in enumerate(layouts)]
    go_each(2, runs)
    rows = adapter_of(run := runs[0][0]).token_rows
    assert rows.ids == MARKS and len(rows.lr_scales) == 1 + bool(settings)
    losses, samples = with_peft(folder, rows.lr_scales)
    for each, _ in runs:
        assert losses_of(each) == pytest.approx(losses, abs=1e-4)
        assert samples_of(each) == samples
    scored = score(configure(keys_of(folder) | LORA | {"run.dir": str(run)}), ALONE)
    assert scored.scores["eval_loss"] == pytest.approx(losses[-1], abs=1e-4)
    merged, _ = both_exports(run)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert their_loss(merged, tokenizer, rows_of(folder / "eval.jsonl")).item() == pytest.approx(losses[-1], abs=1e-4)
    before, after = (load_file(path / "model.safetensors") for path in (folder, run / "merged"))
    assert before.keys() == after.keys()
    for name in (name for name in before if name.endswith(TABLES)):
        assert (before[name] != after[name]).any(1).nonzero().flatten().tolist() == MARKS


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_the_rows_have_the_names_of_a_model_with_a_tower(kind, tmp_path):
    from tests import chat_sweep
    from tests.recipes import hub_models

    hub_models.write(folder := tmp_path / "model", kind)
    chat_sweep.unlearn_the_end(folder)
    (template := tmp_path / "t.jinja").write_text(chat_sweep.TEMPLATE)
    write_rows(folder / "train.jsonl", [{"prompt": "a story", "completion": "good"}] * 2)
    data = {"tokenizer": None, "chat_template": str(template), "seq_len": 16, "eval_path": str(folder / "train.jsonl")}
    go(1, run := tmp_path / "run", keys_of(folder, **data) | LORA | {"train.steps": 1, "eval.prompts": []})
    for name, *flags in ("merged",), ("adapter", "--adapter"):
        assert gacc_here("export", run, run / name, *flags).status == 0
    tables = json.loads((run / "adapter/adapter_config.json").read_text())["trainable_token_indices"]
    base, merged = (hub_models.own_class(x).from_pretrained(x, dtype=torch.float32) for x in (folder, run / "merged"))
    adapted, ids = peft.PeftModel.from_pretrained(base, run / "adapter"), torch.arange(12)[None]
    assert tables["model.language_model.embed_tokens"] == [5]
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged(input_ids=ids).logits, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_killed_run_resumes_on_another_layout_and_precision(tmp_path):
    folder, run = write_base(tmp_path / "model"), tmp_path / "run"
    keys = keys_of(folder) | LORA | {"checkpoint.every": 1, "eval.prompts": []}
    with pytest.raises(RuntimeError, match="-9"):
        go(3, run, keys | {"sharding.stage": 3}, die_after_two_checkpoints)
    go(2, run, keys | {"pipeline.stages": 2, "precision": "bf16"})
    losses, _ = with_peft(folder, adapter_of(run).token_rows.lr_scales)
    assert losses_of(run)[:2] == pytest.approx(losses[:2], abs=1e-4)
    assert losses_of(run)[2:] == pytest.approx(losses[2:], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), [("qwen3", {"tie_word_embeddings": False}), ("gemma3_text", {})])
def test_a_grown_vocabulary_trains_only_its_new_rows(kind, settings, tmp_path):
    folder, run = write(tmp_path / "model", kind, **settings), tmp_path / "run"
    size = write_tokenizer(tmp_path / "more", TEMPLATES["chatml"], added=["unused", "kind"])
    go(1, run, keys_of(folder, tokenizer=str(tmp_path / "more")) | LORA | {"eval.prompts": []})
    assert adapter_of(run).token_rows.ids == [size - 2, size - 1] and adapter_of(run).also_trained == []
    both_exports(run)


def as_in_the_releases(world):
    token_rows.choose = lambda *_: None


@pytest.mark.slow
def test_a_run_that_trained_a_grown_vocabulary_whole_goes_on_so(tmp_path, caplog):
    folder, run = write_base(tmp_path / "model"), tmp_path / "run"
    write_tokenizer(tmp_path / "more", TEMPLATES["chatml"], added=["kind"])
    keys = keys_of(folder, tokenizer=str(tmp_path / "more")) | LORA | {"eval.prompts": [], "batch.size": 1}
    go(1, run, keys | {"train.steps": 1}, as_in_the_releases)
    go_each(1, [(run, keys | {"train.steps": 2}), (tmp_path / "next", keys | {"checkpoint.init_from": str(run)})])
    for adapter in map(adapter_of, (run, tmp_path / "next")):
        assert (adapter.token_rows, adapter.also_trained) == (None, ["model.embed_tokens.weight"])
    assert [row["step"] for row in metrics(run) if row["kind"] == "train"] == [1, 2]
    rewrite_faults(tmp_path / "next", None)
    assert gacc_here("export", tmp_path / "next", tmp_path / "out", "--adapter").status == 0 and not caplog.messages


@pytest.mark.slow
def test_the_summary_the_plan_and_the_check_know_the_rows(tmp_path):
    folder = write_base(tmp_path / "model", "gpt2")
    job = build_job(configure(keys_of(folder) | LORA), ALONE)
    assert job.summary["token rows"].startswith("the base never learnt <|im_start|> <|im_end|>, so their rows train")
    assert job.summary["loss"] == "in chunks of logits"
    done = gacc_here("plan", *arguments(folder))
    assert done.status == 0, done.err
    plan = " ".join(done.out.split())
    assert "counted for <|im_start|> <|im_end|>" in plan and job.summary["parameters"].split()[0] in plan
    done = gacc_forked("check", *arguments(folder), "sharding.stage=3", "optimizer.weight_decay=0.1", cwd=tmp_path)
    assert done.status == 0 and "token rows" in done.out, done.out + done.err


@pytest.mark.slow
def test_adapters_that_peft_cannot_use_are_refused(tmp_path):
    mamba, llama = write(tmp_path / "mamba", "mamba"), write(tmp_path / "llama")
    random = {"task.model": {"pretrained": str(llama), "init": "random"}}
    cases = {
        "reads that layer's weight": keys_of(mamba) | {"lora.targets": ["dt_proj"]},
        "of a Mamba": keys_of(mamba) | {"lora.targets": ["out_proj"]},
        "random first weights": keys_of(llama) | random,
    }
    for index, (words, keys) in enumerate(cases.items()):
        go(1, run := tmp_path / str(index), keys | LORA | {"train.steps": 1, "batch.size": 1, "eval.prompts": []})
        for _ in "noted by the run", "as a release left it":
            done = gacc_here("export", run, tmp_path / "out", "--adapter")
            assert done.status == 2 and words in done.err and not (tmp_path / "out").exists(), done.err
            rewrite_faults(run, None)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "marks"), [("SmolLM2-135M", [1, 2]), ("SmolLM2-135M-Instruct", [])])
def test_a_real_base_never_learnt_its_marks_and_its_chat_model_did(model, marks):
    stored = read_headers(Pretrained(f"HuggingFaceTB/{model}", None))["model.embed_tokens.weight"]
    table = unlearnt.Table(stored, stored.key, *stored.shape)
    assert table.unlearnt([*range(17), *range(1000, 49_000, 500)]) == {*marks, 5, *range(7, 17)}
