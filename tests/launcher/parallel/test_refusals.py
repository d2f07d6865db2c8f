"""Sizes, models and tasks that cannot be split."""

import pytest
import torch

from gacc.launcher.assembly import parallel
from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.errors import InputError
from gacc.launcher.plan import notes
from gacc.recipes.llama import LlamaTask
from tests.cli import gacc_forked
from tests.ranks import configure


@pytest.mark.parametrize(
    ("ranks", "keys", "words"),
    [
        (6, {"parallel.context": 4}, "parallel.context=4 does not divide the number of ranks, 6.*one of 1, 2, 3, 6"),
        (4, {"parallel.tensor": 2, "parallel.context": 4}, "tensor=2 x parallel.context=4 does not.*of 8.*of 1, 2 "),
        (1, {"parallel.tensor": 2}, "Start a multiple of 2 ranks, or set parallel.tensor=1.$"),
        (4, {"pipeline.stages": 2, "parallel.expert": 4}, "stages=2 x parallel.expert=4 does not.*of 8.*of 1, 2 "),
        (8, {"parallel.expert": 4, "sharding.group_size": 2}, "no multiple of parallel.expert=4.*Valid: auto, 4, 8.$"),
        (2, {"parallel.context": 2, "clip.after_reduce": False, "clip.max_norm": 1.0}, "parallel.context=2 splits"),
        (2, {"parallel.tensor": 2, "cuda_graphs": True}, "cuda_graphs=true does not combine with parallel.tensor=2"),
    ],
)
def test_a_layout_is_refused_with_the_sizes_that_would_work(ranks, keys, words):
    with pytest.raises(InputError, match=words):
        check_ranks(configure(keys), ranks)


class OwnLoss(LlamaTask):
    def loss(self, model, batch):
        return super().loss(model, batch) + sum(weight.square().sum() for weight in model.parameters())


class OwnTokens(LlamaTask):
    def tokens(self, batch):
        return 1


def sizes_of(target, **sizes):
    keys = {"task._target_": target, "task.data": {"tokenizer": "bytes"}}
    keys["task.model"] = {"layers": 1, "hidden": 96, "heads": 12} | ({} if "bert" in target else {"kv_heads": 4})
    config = configure(keys | {f"parallel.{axis}": size for axis, size in sizes.items()})
    task = make_task(config)
    with torch.device("meta"):
        return parallel.checked_sizes(config, 24, task, task.blank_model())


@pytest.mark.parametrize(
    ("target", "sizes", "words"),
    [
        ("gacc.recipes.llama.LlamaTask", {"context": 8}, "the 12 attention heads.*one of 1, 2, 3, 4, 6, 12.$"),
        ("gacc.recipes.llama.LlamaTask", {"tensor": 3}, "the 4 key-value heads.*one of 1, 2, 4.$"),
        ("gacc.recipes.llama.LlamaTask", {"tensor": 4, "context": 2}, "the 3 attention heads that.*one of 1, 3.$"),
        ("gacc.recipes.llama.LlamaTask", {"expert": 2}, "the model has no experts"),
        ("gacc.recipes.bert.BertTask", {"context": 2}, "only the models of"),
        (f"{__name__}.OwnLoss", {"tensor": 2}, "OwnLoss has a model or a loss of its own"),
    ],
)
def test_so_is_a_model_or_a_task(target, sizes, words):
    with pytest.raises(InputError, match=words):
        sizes_of(target, **sizes)


def test_a_subclass_that_keeps_the_model_and_the_loss_can_be_split():
    assert sizes_of(f"{__name__}.OwnTokens", tensor=2, context=6) == {"context": 12, "tensor": 4, "expert": 1}


@pytest.mark.slow
@pytest.mark.parametrize("command", [["train", "run.dir=run"], ["submit", "--dry-run", "run.dir=run"]])
def test_the_heads_are_checked_before_any_rank_starts_or_a_job_is_queued(tmp_path, command):
    done = gacc_forked(*command, "+recipe=llama", "device=cpu", "launch.nproc=3", "parallel.context=3", cwd=tmp_path)
    assert done.status == 2
    assert done.err.endswith("the 4 attention heads. The model allows 1, 2, 4. With 3 ranks, set parallel.context=1.\n")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("ranks", "on_node", "warns"), [(16, 8, False), (16, 4, True), (8, 8, False)])
def test_the_plan_says_when_tensor_parallelism_crosses_nodes(ranks, on_node, warns):
    assert any(notes.on_nodes(configure({"parallel.tensor": 8}), ranks, on_node)) == warns
