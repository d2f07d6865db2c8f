"""The balancing loss is that of `transformers` on the whole batch in one process, whatever the layout."""

import importlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")

import transformers

from benchmarks.footprint import measure
from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict
from gacc.launcher.strategies.balancing import Balancing
from gacc.recipes.hf import HfTask
from tests import families, ranks
from tests.cli import gacc_here
from tests.recipes.sft import jobs

WEIGHT, SIZE, STEPS = 0.5, 7, 2
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": WEIGHT, "num_hidden_layers": 3}
THREE_BY_TWO = {"accumulation.steps": 2}
PIPELINE = {"pipeline.stages": 3}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return families.write(tmp_path_factory.mktemp("balanced"), "qwen3_moe", **BALANCED)


def keys_of(source, size=SIZE, **data):
    return jobs.keys_of(source, **data) | {"eval.prompts": [], "batch.size": size, "train.steps": STEPS}


def reference(source, size=SIZE):
    """The rows and the weights of a plain loop, which gives `transformers` each update as one padded batch."""
    model = families.load(source).train()
    task = make_task(ranks.configure(keys_of(source, packing=False)))
    chats = task.dataset("train")
    optimizer = torch.optim.SGD(model.parameters(), jobs.LR, jobs.MOMENTUM)
    rows = []
    for step in range(STEPS):
        batch = task.collate([chats[step * size + index] for index in range(size)], [0] * size)
        result = model(batch["tokens"], attention_mask=batch["mask"].long(), use_cache=False)
        logits = result.logits.flatten(0, 1)[batch["predict_indices"]]
        loss = F.cross_entropy(logits, batch["labels"]) + WEIGHT * result.aux_loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        chosen = [layer[batch["mask"].flatten()].topk(2).indices.flatten() for layer in result.router_logits]
        load = max(4 * each.bincount().max().item() / len(each) for each in chosen)
        rows.append({"loss": loss.item(), "balancing_loss": result.aux_loss.item(), "expert_load": load})
    return rows, model.state_dict()


def assert_matches(result, wanted, case):
    rows, weights = wanted
    for name in rows[0]:
        assert result.column(name) == pytest.approx([row[name] for row in rows], abs=1e-5), (case, name)
    torch.testing.assert_close(result.weights, weights, rtol=0, atol=1e-5, msg=lambda text: f"{case}: {text}")


def test_accumulation_a_pipeline_and_recomputing_match_one_process(source):
    layouts = [THREE_BY_TWO, PIPELINE | {"accumulation.steps": 4}, THREE_BY_TWO | {"activation_checkpointing": True}]
    wanted = reference(source)
    for layout, result in zip(layouts, ranks.train_each(3, [keys_of(source) | x for x in layouts]), strict=True):
        assert_matches(result, wanted, layout)
        assert "whole update" in result.summary["balancing loss"]


@pytest.mark.slow
def test_so_do_padding_sharding_and_ranks_with_no_sample(source):
    padded = keys_of(source, packing=False)
    cases = [
        (SIZE, padded | THREE_BY_TWO | {"sharding.stage": 2}),
        (SIZE, padded | PIPELINE | {"accumulation.steps": 1, "activation_checkpointing": "selective"}),
        (SIZE, keys_of(source) | {"sharding.stage": 3, "accumulation.micro_tokens": 90, "offload.activations": True}),
        (2, keys_of(source, 2) | THREE_BY_TWO | {"sharding.stage": 2}),
        (2, keys_of(source, 2) | THREE_BY_TWO | {"sharding.stage": 3}),
    ]
    wanted = {size: reference(source, size) for size in (SIZE, 2)}
    for (size, keys), result in zip(cases, ranks.train_each(3, [keys for _, keys in cases]), strict=True):
        assert_matches(result, wanted[size], keys)
    sharded_pipeline = keys_of(source) | THREE_BY_TWO | {"pipeline.stages": 2, "sharding.stage": 3}
    assert_matches(ranks.train_each(4, [sharded_pipeline])[0], wanted[SIZE], "a sharded pipeline")


def _stages_beside_a_loss_that_reads_values(config, world):
    """That of `transformers` 5.17 does, and the model is traced with none."""
    module = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    own = module.load_balancing_loss_func

    def reading(logits, *more):
        assert logits is None or logits[0].sum().item()
        return own(logits, *more)

    module.load_balancing_loss_func = reading
    return ranks.build_job(config, world).summary["balancing loss"]


@pytest.mark.slow
def test_a_pipeline_splits_a_model_whose_own_balancing_loss_reads_values(source):
    for line in ranks.on_ranks(2, _stages_beside_a_loss_that_reads_values, keys_of(source) | {"pipeline.stages": 2}):
        assert "whole update" in line


def _training_forwards(_, world, configs):
    counts = []
    for config in configs:
        job = ranks.build_job(config, world)
        calls = []
        job.blocks[0].register_forward_pre_hook(lambda block, _, calls=calls: calls.append(block.training))
        ranks.Run(job, result := ranks.Result(), None).run()
        counts.append((sum(calls), result.rows[0]))
    return counts


def test_only_a_ranks_later_micro_batches_run_twice_and_only_for_a_balancing_loss(source, tmp_path):
    unbalanced = families.write(tmp_path, "qwen3_moe", num_hidden_layers=3)
    cases = [keys_of(folder) | {"accumulation.steps": steps} for folder, steps in ((source, 1), (source, 3))]
    cases.append(keys_of(unbalanced) | {"accumulation.steps": 3})
    counts, rows = zip(*ranks.on_ranks(1, _training_forwards, cases[0], [*map(ranks.configure, cases)])[0], strict=True)
    assert counts == (STEPS, 5 * STEPS, 3 * STEPS)
    assert "balancing_loss" not in rows[2] and rows[2]["expert_load"] == rows[0]["expert_load"] > 1
    assert rows[0]["loss"] - rows[2]["loss"] == pytest.approx(WEIGHT * rows[0]["balancing_loss"], abs=1e-5)


class CallsTheModel(HfTask):
    def loss(self, model, batch):
        return F.cross_entropy(model(batch["tokens"]).logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")


def test_a_loss_that_calls_the_model_itself_is_told_that_it_has_none(source, tmp_path):
    data = [f"data.path={source / 'train.jsonl'}", "data.format=text", "data.seq_len=16", "batch.size=2"]
    keys = [f"task._target_={__name__}.CallsTheModel", "train.steps=2", f"run.dir={tmp_path}", "device=cpu"]
    done = gacc_here("train", "+recipe=hf", f"model.pretrained={source}", *data, *keys)
    assert done.status == 0 and done.out.count("gacc adds no balancing loss") == 1, done.out + done.err


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes in /proc/self/io")
def test_the_plan_counts_what_the_second_forwards_send(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8}
    transformers.MixtralConfig(vocab_size=300, output_router_logits=True, **sizes).save_pretrained(tmp_path)
    keys = {"task._target_": "gacc.recipes.hf.HfTask", "task.model": {"pretrained": str(tmp_path), "init": "random"}}
    keys |= {"task.data": {"tokenizer": "bytes", "seq_len": 64}, "device": "cpu", "launch.nproc": 2}
    keys |= {"batch.size": 32, "accumulation.micro_batch": 4}
    configs = [ranks.configure(keys | layout) for layout in ({"sharding.stage": 3}, {"pipeline.stages": 2})]
    for config, (_, sent) in zip(configs, ranks.on_ranks(2, measure, keys, configs)[0], strict=True):
        assert predict(config, assume(config)).stages[config.sharding.stage].wire == pytest.approx(sent, rel=0.02)


@pytest.mark.slow
def test_gacc_check_agrees(source):
    keys = [f"model.pretrained={source}", f"data.path={source / 'train.jsonl'}", f"data.tokenizer={source / 'words'}"]
    done = gacc_here("check", "+recipe=sft", *keys, "batch.size=6", "accumulation.steps=2", "device=cpu")
    assert done.status == 0 and "add up" in done.out, done.out + done.err


def test_ranks_that_share_a_sample_draw_different_numbers():
    """A GPU's attention draws its own dropout masks, for this rank's heads."""

    def first_draw(token_rank):
        mesh = mock.Mock(axes={}, **{"index.return_value": token_rank})
        runner = Balancing(mock.Mock(device=torch.device("cpu")), None, mesh, lambda: mock.Mock(layers=1, experts=2))
        runner._seed(mock.Mock(seeds=[5]))
        return torch.rand(()).item()

    assert first_draw(0) == first_draw(0) != first_draw(1)
