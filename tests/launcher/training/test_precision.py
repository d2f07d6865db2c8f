import pytest
import torch
from torch import nn

from tests import spies
from tests.ranks import train, train_each
from tests.toys import Awkward

GIVEN = {"task._target_": "tests.toys.Given", "task.weights": [0.0], "train.steps": 1}


@pytest.mark.parametrize(("ranks", "backend"), [(1, "torch"), (2, "torch"), (1, "triton"), (2, "triton")])
def test_512_gradients_of_1_from_a_bf16_model_add_up_to_512(ranks, backend):
    keys = GIVEN | {"task.dtype": "bfloat16", "task.samples": [[1, 0.0, [512.0]]], "precision": "bf16"}
    keys |= {"batch.size": 512, "accumulation.micro_batch": 1, "ops.backend": backend}
    exact, rounded = train_each(ranks, [keys, keys | {"accumulation.dtype": "bf16"}])
    assert exact.column("grad_norm") == [512]
    assert rounded.column("grad_norm") == [256 * ranks]


def test_a_small_fp16_gradient_is_lost_without_a_scale_and_kept_with_one():
    keys = GIVEN | {"task.dtype": "float16", "task.samples": [[1, 0.0, [1e-8]]], "precision": "fp16", "batch.size": 1}
    lost, kept = train_each(1, [keys | {"scaler": "none"}, keys])
    assert lost.column("grad_norm") == [0]
    assert kept.column("grad_norm") == pytest.approx([1e-8], rel=1e-3)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_an_fp16_reduction_does_not_overflow_for_the_number_of_ranks(stage):
    keys = GIVEN | {"task.samples": [[1, 0.0, [60000.0]]], "batch.size": 4, "bucket.reduce_dtype": "fp16"}
    result = train(4, keys | {"sharding.stage": stage}, spies.collectives)
    assert result.column("grad_norm") == pytest.approx([60000], rel=1e-3)
    assert {call[3] for call in spies.gradient_reductions(result.seen)} == {"torch.float16"}


@pytest.mark.parametrize(("precision", "stage"), [("bf16", 1), ("fp16", 2), ("bf16", 3)])
def test_working_weights_are_rounded_masters_and_masters_start_exact(precision, stage):
    keys = {"optimizer": "sgd", "optimizer.lr": 1e-3, "sharding.stage": stage, "scaler": "static", "scaler.scale": 64}
    exact, low = train_each(2, [keys, keys | {"precision": precision}])
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert low.working["embed.weight"].equal(low.weights["embed.weight"].to(dtype))
    assert (low.working["embed.weight"].dtype, low.working["blocks.0.norm.weight"].dtype) == (dtype, torch.float32)
    for name in ("never.weight", "blocks.2.down.weight"):
        assert low.weights[name].equal(exact.weights[name])
    # Steps far below the working precision still add up.
    for name in ("embed.weight", "blocks.0.up.weight"):
        torch.testing.assert_close(low.weights[name], exact.weights[name], rtol=0, atol=3e-5)


class Regression(Awkward):
    """Floating-point inputs and targets, through the usual kinds of layer."""

    def __init__(self, mixed=False):
        super().__init__()
        self.mixed = mixed

    def model(self):
        layers = [nn.LayerNorm(6), nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Linear(6, 6), nn.PReLU(), nn.Linear(6, 1)]
        if self.mixed:
            layers[3].bfloat16()
        return nn.Sequential(*layers)

    def collate(self, samples, seeds):
        x = torch.randn(len(samples), 2, 6, generator=torch.Generator().manual_seed(0))
        return {"x": x, "y": x[..., :1]}

    def count(self, batch):
        return batch["y"].numel()

    def loss(self, model, batch):
        assert batch["y"].dtype == torch.float32
        return (model(batch["x"]).float() - batch["y"]).square().sum()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_float_inputs_and_a_model_that_mixes_precisions(backend):
    keys = {"task._target_": f"{__name__}.Regression", "optimizer.lr": 0.02, "ops.backend": backend, "scaler.scale": 64}
    runs = [keys, keys | {"precision": "fp16"}, keys | {"precision": "bf16", "task.mixed": True}]
    exact, half, mixed = train_each(2, runs)
    assert exact.column("loss")[-1] < 0.9 * exact.column("loss")[0]
    assert half.column("loss") == pytest.approx(exact.column("loss"), rel=0.02)
    assert mixed.column("loss") == pytest.approx(exact.column("loss"), rel=0.05)
    assert (mixed.working["3.weight"].dtype, mixed.working["5.weight"].dtype) == (torch.bfloat16, torch.float32)


def test_a_tiny_bert_tracks_its_fp32_curve(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"the {a} fox saw a {b} dog . " for a in "abcdefg" for b in "stuvwxyz") * 5)
    task = {"task._target_": "gacc.recipes.bert.BertTask", "task.data": {"path": str(text), "seq_len": 16}}
    keys = task | {"task.model": {"layers": 2, "hidden": 16, "heads": 2, "dropout": 0.0}, "train.steps": 40}
    keys |= {"optimizer": "lamb", "optimizer.lr": 0.02, "data.shuffle": True}
    exact, *others = train_each(2, [keys | {"precision": precision} for precision in ("fp32", "bf16", "fp16")])
    assert exact.column("loss")[-1] < exact.column("loss")[0] - 0.5
    for low in others:
        assert low.column("loss") == pytest.approx(exact.column("loss"), rel=0.01)
