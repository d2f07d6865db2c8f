"""The three axes on real ranks. `python -m tests.axes` runs every layout with every variant."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("peft")

from gacc.launcher.parallel import expert
from gacc.recipes.objectives.chat import Chat
from tests import axes, families, parallel_sweep
from tests.launcher.checkpoint.runs import go_each, rows, saved
from tests.parallel_sweep import be_quiet, gap
from tests.recipes.samples import reviews, write_rows
from tests.recipes.sft import jobs

pytestmark = pytest.mark.slow

CONTEXT, TENSOR, EXPERT = (axes.AXES[name] for name in ("context", "tensor", "expert"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return axes.write(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return axes.write(tmp_path_factory.mktemp("mixture"), "mixture")


def assert_as_on_one_rank(folder, ranks, cases, before=be_quiet):
    """Each case is the keys of a run, and its layouts."""
    alone = [(folder / f"{index}-alone", keys) for index, (keys, _) in enumerate(cases)]
    split = {
        (index, str(layout)): (folder / f"{index}-{number}", keys | layout)
        for index, (keys, layouts) in enumerate(cases)
        for number, layout in enumerate(layouts)
    }
    axes.finish(1, alone)
    for outcome in go_each(ranks, list(split.values()), before):
        assert not isinstance(outcome, Exception), outcome
    for (index, layout), (run, keys) in split.items():
        assert gap(run, alone[index][0]) < 1e-4, (index, layout)
        if keys.get("eval.prompts"):
            assert (run / "samples.jsonl").read_text() == (alone[index][0] / "samples.jsonl").read_text()


def test_each_axis_and_each_pair_equals_one_plain_process(tmp_path):
    cases = [
        ("llama", "AdamW", ("context",)),
        ("llama", "Muon", ("tensor",)),
        ("mixture", "LoRA", ("expert",)),
        ("llama", "dropout", ("context", "tensor")),
        ("mixture", "dropout", ("context", "expert")),
        ("mixture", "LAMB", ("context", "pipeline")),
        ("llama", "AdamW", ("context", "stage 3")),
        ("mixture", "LAMB", ("tensor", "expert")),
        ("llama", "Muon", ("tensor", "pipeline")),
        ("mixture", "dropout", ("tensor", "stage 3")),
        ("mixture", "LAMB", ("expert", "pipeline")),
        ("mixture", "Muon", ("expert", "stage 3")),
        ("mixture", "Muon", ("context", "tensor", "expert")),
    ]
    gaps = axes.compare(tmp_path, cases)
    assert {case: found for case, found in gaps.items() if not found <= axes.TOLERANCE} == {}


class Killing:
    """Kills its rank in the third update, once the second is saved."""

    def on_update(self, run, row):
        while run.step == 3 and not list(Path(run.folder, "checkpoints").glob("step-*2")):
            time.sleep(0.01)
        if run.step == 3:
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_run_killed_under_each_axis_resumes_under_another_and_on_one_rank(tmp_path, mixture):
    keys = axes.keys_of(mixture, "Muon") | {"train.steps": 4, "checkpoint.every": 2}
    keys["task.model"] = keys["task.model"] | {"dropout": 0.1}
    moves = {"context": TENSOR, "tensor": EXPERT, "expert": CONTEXT}
    for axis in moves:
        killed = keys | axes.AXES[axis] | {"callbacks.kill._target_": f"{__name__}.Killing"}
        with pytest.raises(RuntimeError, match="-9"):
            go_each(2, [(tmp_path / axis, killed)], be_quiet)
        shutil.copytree(tmp_path / axis, tmp_path / f"{axis}-alone")
    axes.finish(2, [(tmp_path / axis, keys | layout) for axis, layout in moves.items()])
    axes.finish(1, [(tmp_path / name, keys) for name in ("unbroken", *(f"{axis}-alone" for axis in moves))])
    for axis in moves:
        assert gap(tmp_path / axis, tmp_path / "unbroken") < 1e-4
        assert gap(tmp_path / f"{axis}-alone", tmp_path / "unbroken") < 1e-4


def test_a_random_start_has_the_same_bits_on_every_layout(tmp_path, llama, mixture):
    layouts = {llama: [CONTEXT, TENSOR], mixture: [CONTEXT, TENSOR | {"sharding.stage": 3}, EXPERT]}
    runs = {}
    for source, own in layouts.items():
        keys = axes.keys_of(source) | {"optimizer.lr": 0.0, "train.steps": 1}
        keys["task.model"] = keys["task.model"] | {"init": "random"}
        runs[source] = [(tmp_path / f"{source.name}-{index}", keys | each) for index, each in enumerate([{}, *own])]
    axes.finish(1, [own[0] for own in runs.values()])
    axes.finish(2, [run for own in runs.values() for run in own[1:]])
    for (alone, _), *split in runs.values():
        wanted = {name: values for name, values in saved(alone).items() if name.startswith("weights/")}
        for run, _ in split:
            found = saved(run)
            assert all(torch.equal(found[name], values) for name, values in wanted.items())


def in_two_rounds(world):
    be_quiet(world)
    expert.FEWEST_ROWS = 1


def test_quantised_bases_offload_recomputing_and_sampling(tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 128, "moe_intermediate_size": 32}
    wide = jobs.keys_of(jobs.write(tmp_path / "wide", "qwen3_moe", **sizes, mlp_only_layers=[0]))
    narrow = jobs.keys_of(jobs.write(tmp_path / "narrow", hidden_size=64, head_dim=16, intermediate_size=128))
    qlora = jobs.LORA | {"lora.quantize": "nf4", "lora.dropout": 0.2, "eval.max_new_tokens": 2}
    offloaded = {"offload.optimizer": True, "offload.activations": True}
    cases = [
        (wide | qlora, [CONTEXT | offloaded, TENSOR | {"sharding.stage": 3}, EXPERT | offloaded]),
        (narrow | qlora, [TENSOR | offloaded]),  # Its attention's blocks of 64 do not divide, so that stays whole.
        (wide | {"eval.prompts": [], "eval.max_new_tokens": 64}, [EXPERT | {"activation_checkpointing": "selective"}]),
    ]
    assert_as_on_one_rank(tmp_path, 2, cases, in_two_rounds)


class Smoothed(Chat):
    """It reads all that `Outputs` has."""

    def loss(self, outputs, batch):
        spread = outputs.logits().float().log_softmax(-1).mean(-1).sum()
        return -outputs.log_probs(batch["labels"]).sum() - 0.1 * spread + 0.01 * outputs.hidden.square().sum()


def test_an_objective_of_ones_own_a_torch_optimizer_and_trained_token_rows(tmp_path, llama, mixture):
    own = {"task.objective": f"{__name__}.Smoothed"}
    adafactor = {key: value for key, value in axes.keys_of(llama).items() if not key.startswith("optimizer")}
    adafactor |= {"optimizer._target_": "torch.optim.Adafactor", "optimizer.lr": 0.01}
    small = jobs.write(tmp_path / "small", vocab_size=323)
    weights = load_file(small / "model.safetensors")
    weights["model.embed_tokens.weight"][:8] = 0  # The template's marks are then taken to be unlearnt.
    save_file(weights, small / "model.safetensors", {"format": "pt"})
    grown = axes.keys_of(small, "LoRA") | {"task.data": jobs.keys_of(small, tokenizer=None)["task.data"]}
    cases = [
        (axes.keys_of(llama) | own, [CONTEXT, TENSOR]),
        (axes.keys_of(mixture, "LoRA") | {"lora.targets": ["lm_head", "o_proj"]}, [TENSOR]),
        (adafactor, [TENSOR | {"sharding.stage": 0, "ops.fused": False}]),
        (grown, [TENSOR]),
    ]
    assert_as_on_one_rank(tmp_path, 2, cases)
    assert any("lora_rows" in name for name in saved(tmp_path / "3-0"))


def test_short_rows_ranks_with_nothing_to_train_and_experts_with_no_token(tmp_path, mixture):
    """A row has one token, which only the first rank gets. It goes to two of the four experts."""
    path = write_rows(tmp_path / "text.jsonl", reviews(40, 0))
    text = {"path": path, "tokenizer": str(mixture / "words"), "seq_len": 1}
    keys = axes.keys_of(mixture, "dropout") | {"task._target_": "gacc.recipes.hf.HfTask", "task.data": text}
    keys["task.data"] |= {"eval_path": write_rows(tmp_path / "eval.jsonl", [{"text": "red fox"}])}
    layouts = [{"parallel.context": 4}, {"parallel.expert": 4}, TENSOR | EXPERT | {"sharding.stage": 2}]
    assert_as_on_one_rank(tmp_path, 4, [(keys | {"batch.size": 1}, layouts)])
    assert [row["tokens"] for row in rows(tmp_path / "0-0") if row["kind"] == "train"] == [1, 1, 1]


def test_text_in_padded_rows_with_documents_and_with_positions_that_depend_on_the_length(tmp_path, llama):
    path = write_rows(tmp_path / "text.jsonl", reviews(60, 0))
    text = {"path": path, "tokenizer": str(llama / "words"), "seq_len": 21}
    on_text = axes.keys_of(llama, "dropout") | {"task._target_": "gacc.recipes.llama.LlamaTask", "task.data": text}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    phi = families.write(tmp_path / "phi", "phi3", rope_parameters=rope, original_max_position_embeddings=16)
    cases = [
        (on_text, [CONTEXT, TENSOR]),
        (on_text | {"task.data": text | {"mask_documents": True}}, [CONTEXT]),
        (axes.keys_of(phi) | {"task._target_": "gacc.recipes.hf.HfTask", "task.data": text}, [CONTEXT, TENSOR]),
    ]
    assert_as_on_one_rank(tmp_path, 2, cases)


@pytest.mark.parametrize(("kind", "refused"), [("qwen3_5_moe", []), ("gpt_oss", ["tensor"]), ("lfm2", ["expert"])])
def test_linear_attention_sinks_and_convolutions(tmp_path, kind, refused):
    verdicts = {axis: verdict for axis, (verdict, _) in parallel_sweep.examine(kind, tmp_path).items()}
    assert verdicts == {axis: "refused" if axis in refused else "agrees" for axis in parallel_sweep.AXES}


def test_a_plan_that_would_change_the_result_is_refused(tmp_path):
    """Gemma 3n takes a mean over the features of its feed-forward, which its plan splits."""
    keys = jobs.keys_of(families.write(tmp_path / "model", "gemma3n_text")) | TENSOR
    (outcome,) = go_each(2, [(tmp_path / "run", keys)], be_quiet)
    assert "parallel.tensor cannot split this gemma3n_text model, since it gives other logits" in str(outcome)
