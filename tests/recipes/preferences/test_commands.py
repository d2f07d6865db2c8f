"""What the commands make of preferences and of a teacher, and what they refuse."""

import json
import re
import shutil

import pytest
import torch
from torch import nn

pytest.importorskip("peft")

from gacc.launcher.assembly import fakes
from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.assembly.job import build_job
from gacc.launcher.check.rank import check
from gacc.launcher.checkpoint import manifest
from gacc.launcher.engine.interface import local_part
from gacc.launcher.errors import InputError
from gacc.launcher.model import frozen_teacher, quantised
from gacc.launcher.plan.memory_tracker import MemoryTracker
from gacc.launcher.tune.rank import time_updates
from gacc.ops import fused, stand_ins
from gacc.ops.divergence import Divergence
from gacc.recipes.objectives import Dpo
from tests import families, preferences
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import ALONE, go, go_each, rows
from tests.ranks import configure, on_ranks
from tests.recipes.data.chat.styles import TEMPLATES, write_tokenizer
from tests.recipes.samples import edit_json
from tests.recipes.sft import jobs


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return preferences.write(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return preferences.write(tmp_path_factory.mktemp("teacher"), "llama", hidden_size=64, vocab_size=384)


def arguments(recipe, source, file):
    return [f"+recipe={recipe}", f"model.pretrained={source}", f"data.path={source}/{file}.jsonl", "data.seq_len=200"]


class Ipo(Dpo):
    def losses(self, log_probs, margins, batch):
        return (margins / self.beta - 1 / (2 * self.beta)).square()


def test_a_pair_has_its_prompt_once_and_the_head_runs_on_its_replies(source):
    keys = preferences.keys_of("dpo", source)
    shared, padded = (
        build_job(configure(each), ALONE) for each in (keys, preferences.keys_of("dpo", source, None, "padded"))
    )
    batch = shared.state.train[0, 5][0].batch
    pairs = [shared.state.train.samples[index] for index in range(5)]
    prompts = sum(chosen.prompt_length() for (chosen,), _ in pairs)
    assert batch["tokens"].numel() <= sum(len(chat.inputs()) for pair in pairs for (chat,) in pair) - prompts
    assert len(batch["predict_indices"]) == sum(chat.trained.sum() for pair in pairs for (chat,) in pair)
    assert "computed once" in shared.summary["prompt"] and "computed twice" in padded.summary["prompt"]
    assert shared.root(batch).isnan()  # The launcher has not given it the reference's values.


def test_a_model_that_cannot_share_a_prompt_is_found_out(tmp_path, monkeypatch):
    from transformers.models.gpt2.modeling_gpt2 import GPT2Model

    forward = GPT2Model.forward

    def from_zero(self, *given, position_ids=None, packing=None, **options):
        if packing is not None:
            position_ids = torch.cat([torch.arange(length) for length in packing.lengths])[None]
        return forward(self, *given, position_ids=position_ids, packing=packing, **options)

    monkeypatch.setattr(GPT2Model, "forward", from_zero)
    job = build_job(configure(preferences.keys_of("dpo", preferences.write(tmp_path, "gpt2"))), ALONE)
    assert job.summary["prompt"].endswith("cannot share one: it gives other logits after a shared prompt")
    assert job.summary["dropout"] == "off" and "shared_lengths" not in job.state.train[0, 5][0].batch


@pytest.mark.parametrize(
    ("recipe", "file", "more", "words"),
    [
        ("dpo", "pairs", ["task.gamma=1"], "task.gamma is set, and task.objective=dpo has no use for it"),
        ("dpo", "pairs", ["task.objective=chat"], "Valid: dpo, simpo, orpo"),
        ("dpo", "pairs", ["task.beta=0"], "task.beta cannot be 0"),
        ("dpo", "pairs", ["model.dropout=0.1"], "preferences are trained with dropout off"),
        ("dpo", "pairs", ["lora.rank=2", "lora.dropout=0.1"], "this task has dropout off"),
        ("dpo", "pairs", ["data.train_on=all"], "would score the prompt"),
        ("dpo", "chats", [], "chats.jsonl, line 1: there is no pair of replies"),
        ("kto", "replies", ["task.desirable_weight=-1"], "task.desirable_weight cannot be -1"),
        ("kto", "replies", ["batch.size=1"], "batch.size must be at least 2"),
        ("distill", "chats", [], "task.teacher is not set"),
        ("distill", "chats", ["task.teacher=./nowhere/at/all"], "task.teacher=./nowhere/at/all is neither"),
        ("distill", "chats", ["task.teacher=a", "task.divergence=both"], "task.divergence cannot be 'both'"),
        ("distill", "chats", ["task.teacher=a", "task.temperature=0"], "task.temperature cannot be 0"),
        ("sft", "chats", ["lora.quantize=nf4"], "LoRA is off"),
    ],
)
def test_a_bad_key_is_named(source, recipe, file, more, words):
    done = gacc_here("plan", *arguments(recipe, source, file), *more)
    assert done.status == 2 and words in done.err, done.err


@pytest.mark.parametrize("opening", ["<|im_start|>", "<new>"])
def test_each_run_of_a_chain_takes_the_template_of_the_one_before(source, tmp_path, opening, caplog):
    template = "{{ mood }}" + TEMPLATES["chatml"].replace("You are kind.", "red fox").replace("<|im_start|>", opening)
    write_tokenizer(other := tmp_path / "other", template, added=[opening])
    sft, dpo, kto, named = (tmp_path / name for name in ("sft", "dpo", "kto", "named"))

    def keys(objective, start=None, **data):
        made = jobs.keys_of(source) if objective == "sft" else preferences.keys_of(objective, source)
        made["task.data"] |= data
        return made | {"train.steps": 1, "checkpoint.init_from": start and str(start)}

    runs = [(sft, keys("sft", chat_template=str(other))), (dpo, keys("dpo", sft)), (kto, keys("kto", dpo))]
    go_each(1, [*runs, (named, keys("dpo", sft, chat_template=str(other)))])
    assert rows(dpo)[0]["grad_norm"] == rows(named)[0]["grad_norm"]
    assert (families.export(kto, "export") / "chat_template.jinja").read_text() == template

    (sft / "config.yaml").write_text("task: {_target_: sft}\ndata: {template_args: {mood: calm}}")
    make_task(configure(keys("dpo", sft)))
    assert "was trained with data.template_args.mood, which this run does not set" in caplog.text


def test_a_teacher_with_another_tokenizer_is_named(source, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "teacher")

    def prepared():
        return gacc_here("prepare", *arguments("distill", source, "chats"), f"task.teacher={other}")

    write_tokenizer(other, TEMPLATES["chatml"], added=["<spare>"])
    assert prepared().status == 0
    edit_json(other / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert "splits text in another way" in prepared().err
    (other / "tokenizer.json").write_text((teacher / "tokenizer.json").read_text().replace("<|im_end|>", "<|end|>"))
    assert re.search(rf"task.teacher={other} has another tokenizer .*'<\|end\|>' there", prepared().err)


@pytest.mark.slow
def test_the_plan_knows_the_reference_and_the_teacher(source, teacher, monkeypatch):
    def plan(recipe, file, *more):
        done = gacc_here("plan", *arguments(recipe, source, file), "--gpu", "h100", "--json", *more)
        assert done.status == 0, done.err
        return json.loads(done.out)

    sft, dpo, kto = plan("sft", "chats"), plan("dpo", "pairs"), plan("kto", "replies")
    taught = plan("distill", "chats", f"task.teacher={teacher}")
    assert dpo["memory_bytes"]["weights"] == sft["memory_bytes"]["weights"] and "(rejected)" in dpo["lines"]["example"]
    assert "the reference's pass" in dpo["duration"]["mfu_basis"] and "mismatched" in kto["duration"]["mfu_basis"]
    frozen = sum(p.numel() for p in families.load(teacher).parameters())
    assert taught["memory_bytes"]["weights"] - sft["memory_bytes"]["weights"] == pytest.approx(2 * frozen, rel=0.02)
    assert taught["checkpoint_bytes"] == sft["checkpoint_bytes"]
    assert taught["duration"]["flops_per_token"] > 1.5 * sft["duration"]["flops_per_token"]
    monkeypatch.setattr("gacc.recipes.task.PLAN_READS_BYTES", 0)
    for found in (
        dpo,
        kto,
        plan("dpo", "pairs"),
        plan("kto", "replies"),
        plan("distill", "text", f"task.teacher={teacher}"),
    ):
        assert found["memory_bytes"]["activations"] > 0


def _checked(_, world, configs):
    return [check(config, world, 2, 2).faults for config in configs]


@pytest.mark.slow
def test_check_passes_and_tune_times_them(source, teacher):
    names = "dpo", "orpo", "kto", "distill"
    runs = [preferences.keys_of(name, source, teacher, "stage 3") for name in names]
    runs[0] |= {"task.objective": f"{__name__}.Ipo"}
    runs[3] |= {"lora.quantize": "nf4"}
    assert on_ranks(2, _checked, runs[0], list(map(configure, runs)))[0] == [[]] * 4
    assert time_updates(configure(runs[2]), ALONE, 0.0).seconds > 0


def test_the_best_checkpoint_can_follow_a_reward(source, tmp_path):
    assert (
        "mode: max"
        in gacc_here("train", *arguments("dpo", source, "pairs"), "eval.metric=reward_margin", "--cfg", "job").out
    )
    keys = {"eval.metric": "reward_margin", "eval.mode": "max", "eval.every": 1, "eval.prompts": ["red"]}
    outcome = go(1, tmp_path, preferences.keys_of("simpo", source) | keys)
    assert outcome.best == max(row["reward_margin"] for row in rows(tmp_path) if row["kind"] == "eval")


def _held(config, world):
    teacher = frozen_teacher.of(build_job(config, world).root.model)
    return sum(local_part(p)[1].nbytes for p in teacher.parameters()), len(quantised.forms(teacher))


@pytest.mark.slow
def test_the_teacher_is_sharded_and_quantised_and_in_no_checkpoint_or_export(source, teacher, tmp_path):
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    keys = preferences.keys_of("distill", source, copy)
    whole, none = on_ranks(1, _held, keys)[0]
    assert on_ranks(2, _held, keys | {"sharding.stage": 3})[0][0] < 0.55 * whole
    small, count = on_ranks(1, _held, keys | {"lora.quantize": "nf4"})[0]
    assert (none, count) == (0, 14) and small < 0.7 * whole

    qlora = keys | {"lora.rank": 2, "lora.targets": ["q_proj"], "lora.quantize": "nf4", "eval.prompts": ["red"]}
    runs = [(tmp_path / "whole", keys), (tmp_path / "qlora", qlora)]
    go_each(1, [*runs, (tmp_path / "parts", qlora | {"train.steps": 1}), (tmp_path / "parts", qlora)])
    assert rows(tmp_path / "parts")[-1] == rows(tmp_path / "qlora")[-1]
    shutil.rmtree(copy)
    for run, _ in runs:
        saved = manifest.read(run / "checkpoints/step-3")
        assert frozen_teacher.NAME not in saved.text()
        assert families.load(families.export(run, "merged")).config.hidden_size == 24
    with pytest.raises(InputError, match=r"task\.teacher="):
        build_job(configure(keys), ALONE)


def test_the_memory_for_logits_does_not_grow_with_the_tokens():
    def peak(tokens):
        with fakes.faking(), stand_ins.fused_layers("cuda", is_fused=True, uses_triton=True):
            student, teacher = (
                fused.Projection(torch.empty(tokens, 64, requires_grad=True), nn.Linear(64, 128_256)) for _ in range(2)
            )
            labels = torch.zeros(tokens, dtype=torch.int64)
            with MemoryTracker() as memory:
                fused.linear_divergence(student, teacher, labels, Divergence()).backward()
        return memory.take_peak()

    of_hidden_states = 6 * 4 * 64 * 30_000  # Whole logits would take over 300 times as much.
    assert 0 < peak(32_000) - peak(2_000) < of_hidden_states
