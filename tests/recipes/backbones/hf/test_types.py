"""A sample of `python -m tests.sweep`: one type for each way in which types differ."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from gacc.recipes.backbones.hf import packing  # noqa: E402
from gacc.recipes.hf import HfTask  # noqa: E402
from tests import ranks, sweep  # noqa: E402
from tests.launcher.checkpoint.runs import go_each, saved  # noqa: E402
from tests.recipes import tiny  # noqa: E402
from tests.recipes.samples import edit_json, first_batch, randomised, write_text  # noqa: E402
from tests.recipes.sft import jobs  # noqa: E402

slow = pytest.mark.slow
SHORT = {"seq_len": 16}


@pytest.mark.parametrize(
    ("style", "kind", "verdict", "words"),
    [
        ("causal", "xlnet", "refused", "xlnet model lets a token see later ones"),
        ("classifier", "fnet", "trains", ""),
        ("masked", "roberta", "trains", "has 31 positions"),
        pytest.param("causal", "gemma3", "trains", "one curve with dropout", marks=slow),
        pytest.param("causal", "mpt", "trains", "a rate that is refused", marks=slow),
        pytest.param("causal", "mixtral", "trains", "", marks=slow),
        pytest.param("causal", "mamba", "trains", "", marks=slow),
        pytest.param("chat", "mixtral", "trains", "packed", marks=slow),
        pytest.param("chat", "jamba", "trains", "only merged, since peft would get", marks=slow),
        pytest.param("chat", "camembert", "trains", "with token rows", marks=slow),
        pytest.param("chat", "git", "trains", "by the end of its name", marks=slow),
        pytest.param("chat", "gemma3n_text", "trains", "packed", marks=slow),
        pytest.param("chat", "bloom", "trains", "cannot be replaced", marks=slow),
        pytest.param("chat", "mamba2", "trains", "packed", marks=slow),
        pytest.param("chat", "prophetnet", "refused", "when a row is padded", marks=slow),
        pytest.param("masked", "bart", "refused", "a bart model", marks=slow),
        pytest.param("masked", "modernbert", "trains", "one curve with dropout", marks=slow),
        pytest.param("masked", "xmod", "refused", "xmod model fails", marks=slow),
        pytest.param("classifier", "bart", "trains", "", marks=slow),
        pytest.param("classifier", "gpt2", "trains", "", marks=slow),
        pytest.param("classifier", "ibert", "trains", "", marks=slow),
        pytest.param("classifier", "xlnet", "trains", "", marks=slow),
    ],
)
def test_a_type_trains_as_in_transformers_or_is_refused_by_name(tmp_path, style, kind, verdict, words):
    found, detail = sweep.examine(style, kind, tmp_path)
    assert found == verdict and words in detail, detail


def test_the_balancing_loss_is_that_of_transformers_if_the_config_asks_for_it(tmp_path):
    tiny.write(tmp_path, "mixtral", transformers.AutoModelForCausalLM, "causal")
    losses = []
    for asks, line in (False, "off; "), (True, "the whole update"):
        edit_json(tmp_path / "config.json", output_router_logits=asks, router_aux_loss_coef=0.5)
        task = HfTask({"pretrained": str(tmp_path)}, {"path": write_text(tmp_path / "a.txt"), "seq_len": 16})
        batch, theirs = first_batch(task), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        losses.append(task.loss(task.model(), batch) / task.count(batch))
        expected = theirs(batch["tokens"], labels=batch["labels"], shift_labels=batch["labels"]).loss
        torch.testing.assert_close(losses[-1], expected)
        assert line in task.describe()["balancing loss"]
    assert losses[1] > losses[0] + 0.4


def forget_how_roberta_counts(_):
    packing._count_from_padding_id = lambda *_: None


@slow
def test_a_type_that_only_its_weights_show_to_be_unpackable_is_not_packed_on_a_resume(tmp_path):
    sizes = {"intermediate_size": 24, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    folder = jobs.write(tmp_path / "model", "gpt2")
    config = transformers.AutoConfig.from_pretrained(folder)
    sizes |= {"vocab_size": config.vocab_size, "hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.RobertaForCausalLM(transformers.RobertaConfig(is_decoder=True, **sizes))
    randomised(model).save_pretrained(folder)
    keys = jobs.keys_of(folder) | {"eval.prompts": []}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    go_each(1, [(whole, keys), (parts, keys | {"train.steps": 1}), (parts, keys)], forget_how_roberta_counts)
    torch.testing.assert_close(saved(parts), saved(whole))


@slow
def test_layerdrop_at_stage_3_is_named(tmp_path):
    tiny.write(tmp_path, "opt", transformers.AutoModelForCausalLM, "causal")
    edit_json(tmp_path / "config.json", layerdrop=0.1)
    keys = {"task._target_": "gacc.recipes.hf.HfTask", "task.model": {"pretrained": str(tmp_path)}}
    keys |= {"task.data": {"path": write_text(tmp_path / "a.txt"), "seq_len": 16}, "sharding.stage": 3}
    result = ranks.train(2, keys | {"train.steps": 100}, fails=True)
    assert "The ranks ran different blocks" in result.error


@slow
def test_experts_start_and_train_alike_on_any_layout(tmp_path):
    tiny.write(tmp_path, "qwen3_moe", transformers.AutoModelForCausalLM, "causal")
    keys = {"task._target_": "gacc.recipes.hf.HfTask", "task.data": {"path": write_text(tmp_path / "a.txt")} | SHORT}
    keys |= {"train.steps": 2, "optimizer": "sgd", "optimizer.lr": 0.1, "ops.backend": "torch"}
    starts = [keys | {"task.model": {"pretrained": str(tmp_path), "init": init}} for init in ("pretrained", "random")]
    layouts = {"sharding.stage": 0, "ops.fused": False}, {"sharding.stage": 3}
    results = ranks.train_each(2, [start | layout for start in starts for layout in layouts])
    for whole, sharded in results[:2], results[2:]:
        assert "ops.fused=false" in whole.summary["loss"] and "in chunks" in sharded.summary["loss"]
        assert "first weights" not in sharded.summary
        torch.testing.assert_close(sharded.weights, whole.weights)
