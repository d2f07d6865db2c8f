"""What the commands make of a run on conversations."""

import json
import shutil

import pytest
import torch

from gacc.launcher.assembly.job import build_job
from gacc.launcher.check.rank import check
from gacc.launcher.errors import InputError
from gacc.launcher.training import sampling
from gacc.launcher.training.evaluation import score
from gacc.launcher.tune.rank import time_updates
from gacc.launcher.tune.space import Space
from tests.cli import gacc_here, metrics
from tests.launcher.checkpoint.runs import ALONE, go, go_each
from tests.ranks import configure, on_ranks
from tests.recipes.data.chat.styles import TEMPLATES, assistant, user, write_tokenizer
from tests.recipes.samples import edit_weights, load_export, write_rows
from tests.recipes.sft.jobs import LORA, keys_of, their_loss, their_samples, write

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("model"))


def arguments(folder):
    return ["+recipe=sft", f"model.pretrained={folder}", f"data.path={folder}/train.jsonl", "data.seq_len=200"]


def test_exports_give_the_score_and_the_samples_of_the_run(folder, tmp_path):
    choices = [
        {},
        LORA,
        LORA | {"lora.also_train": ["lm_head", "norm"]},
        LORA | {"lora.targets": ["lm_head", "q_proj"]},
    ]
    runs = [(tmp_path / str(index), keys_of(folder) | keys) for index, keys in enumerate(choices)]
    go_each(1, runs)
    held_out = [json.loads(line) for line in (folder / "eval.jsonl").open()]
    for run, keys in runs:
        assert gacc_here("export", run, run / "merged").status == 0
        loaded = [load_export(run / "merged", "AutoModelForCausalLM")]
        done = gacc_here("export", run, run / "adapter", "--adapter")
        if "lora.rank" in keys:
            model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
            loaded.append((model, transformers.AutoTokenizer.from_pretrained(run / "adapter")))
            assert "holds a whole model" in gacc_here("export", run, run / "merged", "--adapter").err
            assert "holds an adapter" in gacc_here("export", run, run / "adapter").err
        else:
            assert done.status == 2 and "was trained without LoRA" in done.err
        samples = [json.loads(line) for line in (run / "samples.jsonl").open()]
        for model, tokenizer in loaded:
            assert their_loss(model, tokenizer, held_out).item() == pytest.approx(
                metrics(run)[-1]["eval_loss"], abs=1e-4
            )
            assert their_samples(model, tokenizer, eos_token_id=[1, 3]) == [row["text"] for row in samples]
        scored = score(configure(keys | {"run.dir": str(run)}), ALONE)
        assert scored.scores["eval_loss"] == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-6)
        assert [row | {"step": 3} for row in scored.samples] == samples


def test_a_checkpoint_is_small_and_the_exports_keep_the_template_and_the_end_token(tmp_path):
    folder, run = write(tmp_path / "model", hidden_size=192, intermediate_size=512), tmp_path / "run"
    (own := tmp_path / "own.jinja").write_text(TEMPLATES["gemma"])
    keys = keys_of(folder, chat_template=str(own)) | {"lora.rank": 1, "optimizer.momentum": 0, "precision": "bf16"}
    go(1, run, keys | {"train.steps": 1, "batch.size": 1, "eval.prompts": []})
    own.unlink()
    assert (
        sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
        < (folder / "model.safetensors").stat().st_size / 10
    )
    for name, *flags in ("merged",), ("adapter", "--adapter", "--dtype", "bf16"):
        assert gacc_here("export", run, tmp_path / name, *flags).status == 0
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / name)
        ends = transformers.GenerationConfig.from_pretrained(tmp_path / name).eos_token_id
        assert tokenizer.chat_template == TEMPLATES["gemma"] and tokenizer.decode(ends) == "</s><end_of_turn>"
    merged, base = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (tmp_path / "merged", folder))
    assert merged.lm_head.weight.equal(base.lm_head.weight)  # The base is not rounded to the run's precision.


def test_tokens_that_the_base_lacks_are_learnt_and_go_with_the_adapter(folder, tmp_path):
    write_tokenizer(tmp_path / "more", TEMPLATES["chatml"], added=["kind"])
    go(1, run := tmp_path / "run", keys_of(folder, tokenizer=str(tmp_path / "more")) | LORA | {"eval.prompts": []})
    out = tmp_path / "out"
    assert gacc_here("export", run, out, "--adapter").status == 0
    model, tokenizer = (
        peft.AutoPeftModelForCausalLM.from_pretrained(out),
        transformers.AutoTokenizer.from_pretrained(out),
    )
    loss = their_loss(model, tokenizer, [json.loads(line) for line in (folder / "eval.jsonl").open()])
    assert loss.item() == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-4)


def test_a_base_that_changed_or_is_gone_is_named_and_nothing_is_lost(folder, tmp_path):
    copy, run = shutil.copytree(folder, tmp_path / "model"), tmp_path / "run"
    keys, name = keys_of(copy) | LORA, "model.layers.1.mlp.up_proj.weight"
    go(1, run, keys | {"train.steps": 1})

    def nudged(weights):
        weights[name][3, 5] = weights[name][3, 5].nextafter(torch.tensor(9.0))
        return weights

    edit_weights(copy, nudged)
    words = f"The base model has changed since {run}/checkpoints/step-1 was saved: {name} differs"
    assert words in str(go(1, run, keys)) and words in gacc_here("export", run, tmp_path / "out").err
    assert not (tmp_path / "out").exists()
    (copy / "model.safetensors").unlink()
    assert f"model.pretrained={copy}: there is no model.safetensors" in str(go(1, run, keys))
    assert gacc_here("export", run, tmp_path / "out", "--adapter").status == 0
    shutil.copy(folder / "model.safetensors", copy)
    assert go(1, run, keys).step == 3


def test_plan_and_prepare_show_what_is_learnt_as_text(folder, tmp_path):
    rows = [{"messages": [user("[bold]a[/]\x1b[2J"), assistant("{{ b }}")]}] * 3
    for command in "plan", "prepare":
        done = gacc_here(command, *arguments(folder), f"data.path={write_rows(tmp_path / 'a.jsonl', rows)}")
        assert done.status == 0, done.err
        for words in r"[bold]a[/]\x1b[2J", "[[{{ b }}<|im_end|>]]", "are trained", "0 cut, 0 dropped", "is one row":
            assert words in done.out


@pytest.mark.slow
def test_the_plan_counts_lora_and_the_tokens_of_a_micro_batch(folder, monkeypatch):
    def plan(*more):
        done = gacc_here("plan", *arguments(folder), "--gpu", "h100", "--json", *more)
        assert done.status == 0, done.err
        return json.loads(done.out)

    whole, adapted = plan(), plan("lora.rank=2", "accumulation.micro_tokens=150")
    assert adapted["checkpoint_bytes"] == 12 * adapted["parameters"] == 12 * (1536 + 2 * 24)
    slots = 2 * 8 * 327  # The embedding and the head each hold every token's place among the rows.
    assert adapted["memory_bytes"]["weights"] < 2.2 * (adapted["parameters"] + whole["parameters"]) + slots
    assert whole["batch"]["micro_batches"] == 1 and adapted["batch"]["micro_batches"] > 4
    assert 0 < adapted["memory_bytes"]["activations"] < whole["memory_bytes"]["activations"] / 3
    monkeypatch.setattr("gacc.recipes.task.PLAN_READS_BYTES", 0)
    unread = plan("accumulation.micro_tokens=400", "train.steps=1")
    assert unread["batch"]["micro_batches"] == 8 and unread["duration"]["tokens"] == 16 * 199
    assert "example" not in unread["lines"]


def test_the_recipe_takes_a_higher_rate_for_an_adapter(folder):
    rates = [
        gacc_here("train", *arguments(folder), *more, "--cfg", "job", "--resolve").out for more in ([], ["lora.rank=4"])
    ]
    assert "lr: 2.0e-05" in rates[0] and "lr: 0.0002" in rates[1]


def _checked(config, world):
    return check(config, world, 2, 2).faults


def test_check_passes_and_tune_measures_token_limits(folder):
    keys = keys_of(folder) | LORA | {"accumulation.micro_tokens": 128, "sharding.stage": 3}
    assert on_ranks(2, _checked, keys) == [[], []]
    timing = time_updates(config := configure(keys), ALONE, 0.0)
    larger, smaller = Space(config, 1, "cpu").axes["accumulation.micro_tokens"]({}, timing)
    assert [[next(iter(each.values())) for each in ladder] for ladder in (larger, smaller)] == [[256, 512], [64, 32]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("gemma3_text", "a micro-batch is one row"),
        ("bloom", "padded, since this model cannot keep them apart: its "),
        ("gpt2", "a micro-batch is one row"),
    ],
)
def test_the_plan_says_whether_a_model_packs(kind, line, tmp_path):
    job = build_job(configure(keys_of(write(tmp_path, kind))), ALONE)
    assert line in job.summary["packing"] and line in gacc_here("plan", *arguments(tmp_path)).out
    batch, rows = job.state.train[0, 5][0].batch, []
    with job.root.model.lm_head.register_forward_hook(lambda _, inputs, out: rows.append(inputs[0].shape[:-1].numel())):
        job.root.task.backbone._has_plain_head = False
        job.root(batch)
    assert rows == [len(batch["labels"])]  # The head runs on the trained positions only.


def test_data_packing_decides_between_one_row_and_padded_rows(folder):
    jobs = [build_job(configure(keys_of(folder, packing=packs)), ALONE) for packs in (True, False)]
    assert [len(job.state.train[0, 5][0].batch["tokens"]) for job in jobs] == [1, 5]
    assert jobs[1].summary["packing"].endswith("since data.packing=false")


def test_a_model_that_mixes_packed_conversations_is_found_out(tmp_path, monkeypatch):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    forward = GPT2MLP.forward
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    job = build_job(configure(keys_of(write(tmp_path, "gpt2"))), ALONE)
    assert "would see the one before it" in job.summary["packing"] and "mask" in job.state.train[0, 5][0].batch


def test_prompts_that_cannot_be_continued_are_refused_before_training(folder, tmp_path):
    (own := tmp_path / "own.jinja").write_text(
        "{{ raise_exception('No') if messages[0].content == 'no hill' }}" + TEMPLATES["chatml"]
    )
    cases = {
        "the task cannot continue a text": {"eval.prompts": ["a"]},
        "eval.prompts: 'no hill'": keys_of(folder, chat_template=str(own)) | {"eval.prompts": ["no hill"]},
    }
    for words, keys in cases.items():
        with pytest.raises(InputError, match=words):
            sampling.check(build_job(configure(keys), ALONE))


@pytest.mark.parametrize("left_out", ["model.pretrained", "data.path"])
def test_the_two_keys_that_the_recipe_needs(folder, left_out):
    done = gacc_here("prepare", *(each for each in arguments(folder) if not each.startswith(left_out)))
    assert done.status == 2 and f"{left_out} is not set" in done.err
