"""A sample of `python -m tests.sweep`: one type for each way in which types differ."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from gacc.recipes.hf import HfTask  # noqa: E402
from tests import ranks, sweep  # noqa: E402
from tests.recipes import tiny  # noqa: E402
from tests.recipes.samples import edit_json, first_batch, write_text  # noqa: E402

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
        pytest.param("chat", "moshi", "trains", "window is only in its mask", marks=slow),
        pytest.param("chat", "roberta", "trains", "other logits when packed", marks=slow),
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
    for asks, line in (False, "off, since"), (True, "changes the answer"):
        edit_json(tmp_path / "config.json", output_router_logits=asks, router_aux_loss_coef=0.5)
        task = HfTask({"pretrained": str(tmp_path)}, {"path": write_text(tmp_path / "a.txt"), "seq_len": 16})
        batch, theirs = first_batch(task), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        losses.append(task.loss(task.model(), batch) / task.count(batch))
        expected = theirs(batch["tokens"], labels=batch["labels"], shift_labels=batch["labels"]).loss
        torch.testing.assert_close(losses[-1], expected)
        assert line in task.describe()["balancing loss"]
    assert losses[1] > losses[0] + 0.4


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
