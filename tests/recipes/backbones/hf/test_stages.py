"""Pipelines of `transformers` models: where they are cut, what a stage holds, and which are refused."""

import pytest
import torch

pytest.importorskip("transformers")

from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.errors import InputError
from gacc.recipes.backbones.hf import packing
from tests import families, ranks
from tests.chat_sweep import why_unsplit
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import go_each, saved
from tests.recipes.sft import jobs

PIPELINE = {"pipeline.stages": 2, "accumulation.steps": 2}
SHARED_KEYS = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "sliding_window": 6}
SHARED_KEYS |= {"layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2]}


def task_of(folder):
    return make_task(ranks.configure(jobs.keys_of(folder)))


def layers_in(stage, model):
    return [index for index, layer in enumerate(model.model.layers) if layer in set(stage.modules())]


def test_layers_that_share_keys_stay_in_one_stage_with_the_embedding_that_they_read(tmp_path):
    task = task_of(families.write(tmp_path, "gemma4_text", **SHARED_KEYS))
    model = task.model()
    first, last = task.stages(model, 2)
    assert (layers_in(first, model), layers_in(last, model)) == ([0], [1, 2, 3, 4])
    assert model.model.embed_tokens in set(last.modules())
    with pytest.raises(InputError, match=r"gemma4_text model, since .* shared keys, .* at most pipeline.stages=2"):
        task.stages(model, 3)
    assert why_unsplit(task) == ""


def test_a_stage_holds_only_its_own_part(tmp_path):
    task = task_of(families.write(tmp_path, "mixtral", num_hidden_layers=3))
    model = task.model()
    held = [set(stage.parameters()) for stage in task.stages(model, 3)]
    assert sum(map(len, held)) == len(set().union(*held)) == len(list(model.parameters()))
    with pytest.raises(InputError, match="the model has 3 layers and each stage needs one"):
        task.stages(model, 4)


def test_a_type_with_no_plan_says_so(tmp_path):
    task = task_of(jobs.write(tmp_path, "gpt2"))
    with pytest.raises(InputError, match="cannot split this gpt2 model, since transformers has no base_model_pp_plan"):
        task.stages(task.model(), 2)


def fail_the_last_stages_trial(world):
    def verify(*_):
        raise packing.Unpackable("of a planted fault")

    if world.rank == 1:
        packing.verify = verify


@pytest.mark.slow
def test_dropout_a_resume_and_a_stage_that_cannot_pack_leave_the_run_as_it_is(tmp_path):
    source = families.write(tmp_path / "model", "gemma2", num_hidden_layers=2)
    keys = jobs.keys_of(source) | {"task.model": {"pretrained": str(source), "dropout": 0.2}}
    whole, parts, padded = tmp_path / "whole", tmp_path / "parts", tmp_path / "padded"
    go_each(2, [(whole, keys), (parts, keys | {"train.steps": 1}), (parts, keys | PIPELINE)])
    go_each(2, [(padded, keys | PIPELINE)], fail_the_last_stages_trial)
    for run in parts, padded:
        torch.testing.assert_close(saved(run), saved(whole), rtol=0, atol=1e-5)
        assert (run / "samples.jsonl").read_text().splitlines()[-2:] == (
            whole / "samples.jsonl"
        ).read_text().splitlines()


@pytest.mark.slow
def test_a_plan_follows_the_stages_of_a_mixture_with_its_balancing_loss(tmp_path):
    source = families.write(tmp_path, "qwen3_moe", num_hidden_layers=4, output_router_logits=True)
    keys = [f"model.pretrained={source}", f"data.path={source / 'train.jsonl'}", f"data.tokenizer={source / 'words'}"]
    done = gacc_here("plan", "+recipe=sft", *keys, "launch.nproc=2", "pipeline.stages=2", "--gpu", "h100")
    assert done.status == 0 and "stage 1" in done.out and "does not run" not in done.out, done.out + done.err
