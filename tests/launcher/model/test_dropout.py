"""Dropout in a user's own model, which calls torch's functions."""

import contextlib
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from gacc.launcher.assembly.dropout import make_sites
from gacc.launcher.assembly.job import build_job
from gacc.launcher.errors import InputError
from gacc.launcher.model import blocks, dropout
from gacc.launcher.model.dropout import keyed
from gacc.launcher.model.torch_dropout import KeyedDropout
from gacc.launcher.training.step import Step
from tests.ranks import on_ranks, train_each
from tests.reference import assert_same_run
from tests.toys import WIDTH, Awkward, NestedBackward

SGD = {"optimizer": "sgd", "optimizer.lr": 0.1, "clip.max_norm": None, "deterministic": True, "task.dropout": 0.3}
ONE_BY_ONE = {"accumulation.micro_batch": 1}


def task(name, **keys):
    return SGD | {"task._target_": f"{__name__}.{name}"} | {f"task.{key}": value for key, value in keys.items()}


class Everything(nn.Module):
    """Each way to call for dropout that is keyed."""

    def __init__(self, rate):
        super().__init__()
        self.rate, self.channels, self.in_place = rate, nn.Dropout1d(rate), nn.Dropout(rate, inplace=True)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 1, 9, rate, batch_first=True)
        self.with_weights = nn.MultiheadAttention(WIDTH, WIDTH, rate)

    def forward(self, x):
        x = self.layer(self.in_place(F.dropout(x, self.rate, self.training) * 2))
        x = x + self.with_weights(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1)
        x = x + F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate * self.training, is_causal=True)
        gate = torch.dropout(x.mean((1, 2)), self.rate, self.training)
        return self.channels(x) + gate[:, None, None]


class Varied(Awkward):
    def model(self):
        model = super().model()
        model.blocks[1] = Everything(self.dropout)
        return model


class OwnCheckpoints(Varied):
    """Checkpoints a block, a plain function that draws a mask, and one inside the other."""

    def __init__(self, reentrant, **keys):
        super().__init__(**keys)
        self.again = lambda run, x: run(x) if reentrant is None else checkpoint(run, x, use_reentrant=reentrant)

    def logits(self, model, batch):
        def inner(x):
            return model.blocks[2](F.dropout(x, 0.2).tanh())

        x = self.again(model.blocks[0], model.embed(batch["ids"]))
        return model.logits(self.again(lambda x: model.blocks[1](self.again(inner, x)), x))


class Unmatched(Awkward):
    """The first block sees its rows in another shape."""

    def __init__(self, how, **keys):
        super().__init__(**keys)
        self.how = how

    def logits(self, model, batch):
        x, block = model.embed(batch["ids"]), model.blocks[0]
        x = block(x.flatten(0, 1)).view_as(x) if self.how == "flat" else block(x.transpose(0, 1)).transpose(0, 1)
        return model.logits(model.blocks[1](x))


class LeftToTorch(Awkward):
    keyed_dropout = False


def test_a_users_dropout_gives_one_curve_on_any_layout():
    keys = task("Varied", held_out=4)
    alone, without, epochs, *same = train_each(
        1,
        [
            keys,
            keys | {"task.dropout": 0.0},
            keys | {"task.size": 7, "optimizer.lr": 0.0},
            keys | ONE_BY_ONE,
            keys | {"accumulation.steps": 2, "activation_checkpointing": True},
            keys | {"ops.fused": False},
            keys | {"ops.backend": "triton"},
        ],
    )
    layouts = [{"sharding.stage": stage, "accumulation.steps": 2} for stage in range(4)]
    layouts += [{"pipeline.stages": 3} | ONE_BY_ONE, {"sharding.stage": 3, "activation_checkpointing": True}]
    for run in [*same, *train_each(3, [keys | layout for layout in layouts])]:
        assert_same_run(run, alone, 1e-5)
        assert not [warning for warning in run.warnings if "dropout" in warning]
    assert alone.column("loss")[0] != pytest.approx(without.column("loss")[0], rel=1e-3)
    assert len(set(epochs.column("loss"))) == 4  # The same weights and samples, in four epochs.
    assert alone.summary["dropout"] == "masks keyed by the sample"
    assert "dropout" not in without.summary


def test_a_models_own_checkpoints_draw_the_same_masks_again():
    runs = [task("OwnCheckpoints", reentrant=kind) | ONE_BY_ONE for kind in (False, True)]
    runs += [keys | {"activation_checkpointing": True} for keys in runs]
    plain, *others = train_each(1, [task("OwnCheckpoints", reentrant=None), *runs])
    for run in others:
        assert_same_run(run, plain, 1e-5)
        assert run.warnings == []


def test_rows_that_are_not_the_samples_are_left_to_torch_and_named_once():
    cases = [task("Unmatched", how="flat"), task("Unmatched", how="transposed")]
    cases += [cases[1] | {"batch.size": 10}]  # Five samples a rank, of five tokens each.
    cases += [cases[0] | {"batch.size": 1, "sharding.stage": 0}, SGD | {"task._target_": "tests.toys.NestedBackward"}]
    cases[-1] |= {"bucket.overlap": False}
    for run, site in zip(train_each(2, cases), ["blocks.0.drop"] * 4 + ["blocks.1.drop"], strict=True):
        (warning,) = [each for each in run.warnings if "dropout" in each]
        assert warning.startswith(f"The dropout in {site} cannot be keyed by the sample")


def drop_path(x, keep, how):
    shape = (len(x), 1, 1)
    if how == "timm":
        return x * x.new_empty(shape).bernoulli_(keep).div_(keep)
    if how == "transformers":
        return x / keep * torch.floor(keep + torch.rand(shape, dtype=x.dtype, device=x.device))
    return x / keep * torch.bernoulli(x.new_full(shape, keep))


class DroppedPaths(Awkward):
    def __init__(self, how, dropout):
        super().__init__()
        self.how, self.keep = how, 1 - dropout

    def logits(self, model, batch):
        x = model.embed(batch["ids"])
        for block in model.blocks:
            x = x + drop_path(block(x), self.keep, self.how)
        return model.logits(x)


def test_drop_path_gives_one_curve_on_any_layout():
    runs = [task("DroppedPaths", how=how) for how in ("timm", "transformers", "bernoulli")]
    *whole, without = train_each(1, [*runs, runs[0] | {"task.dropout": 0.0}])
    for alone, split in zip(whole, train_each(2, [keys | ONE_BY_ONE for keys in runs]), strict=True):
        assert_same_run(split, alone, 1e-5)
        assert split.warnings == [] and alone.column("loss") != pytest.approx(without.column("loss"), rel=1e-3)


@pytest.mark.parametrize("how", ["timm", "transformers", "bernoulli"])
def test_drop_path_keeps_its_share_of_the_samples_at_each_site_anew(how):
    class Twice(nn.Module):
        def forward(self, x):
            return torch.stack([drop_path(x, 0.75, how), drop_path(x, 0.75, how)])

    kept = run_keyed(nn.Sequential(Twice()), torch.ones(4000, 1, 1), seeds=range(4000))[0].flatten(1) > 0
    shares = [*kept.float().mean(1).tolist(), kept.all(0).float().mean().item()]
    assert shares == pytest.approx([0.75, 0.75, 0.75**2], abs=0.03)


class WarmingUp(Awkward):
    def __init__(self, dropout):
        super().__init__(dropout=dropout)
        self.seen = 0

    def loss(self, model, batch):
        self.seen += len(batch["ids"])
        return super().loss(model, batch) * ((self.seen + 4) // 5)


def test_a_batch_as_long_as_its_rows_is_keyed_with_no_warning_and_no_trace():
    keys = task("WarmingUp") | {"batch.size": 5}
    square, one_by_one = train_each(1, [keys, keys | ONE_BY_ONE])
    assert_same_run(square, one_by_one, 1e-5)
    assert square.warnings == []


def test_a_task_may_leave_its_dropout_to_torch():
    whole, one_by_one = train_each(1, [task("LeftToTorch"), task("LeftToTorch") | ONE_BY_ONE])
    assert whole.column("loss")[0] != pytest.approx(one_by_one.column("loss")[0], rel=1e-3)
    assert "keyed_dropout = False" in whole.summary["dropout"]


def run_keyed(model, *inputs, seeds=(1, 2, 3), lengths=None):
    class Task:
        def packed_lengths(self, batch):
            return lengths

    sites = make_sites(Task(), model, blocks.listed(model), torch.device("cpu"), fused_attention=False)
    with keyed(sites, Task(), {}, seeds):
        out = model(*inputs)
    return out, list(sites.unkeyed)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [1, 2])
def test_compiled_masks_of_a_packed_row_or_its_slice_take_any_length(parts):
    graphs = []
    layer = nn.Dropout()
    drop = torch.compile(
        lambda x: x * dropout.mask(x, layer).rows[..., None], backend=lambda g, _: graphs.append(g) or g
    )
    sites = make_sites(object(), layer, [], torch.device("cpu"), fused_attention=False)
    torch.compiler.reset()
    for length in 6, 8, 10, 12:
        sliced = dropout.slices(parts * length, [(parts, 1)]) if parts > 1 else contextlib.nullcontext()
        with sites.forward([1, 2], [3, parts * length - 3]), sliced:
            drop(torch.ones(1, length, 4))
    assert len(graphs) == 2


def test_a_mask_follows_its_sample_through_order_padding_and_packing():
    def dropped(*shape, **how):
        return run_keyed(nn.Sequential(nn.Dropout()), torch.ones(shape), **how)[0]

    whole = dropped(3, 6, 50)
    assert torch.equal(dropped(2, 4, 50, seeds=(3, 1)), whole[[2, 0], :4])
    assert torch.equal(dropped(1, 9, 50, lengths=[2, 6, 1])[0], torch.cat([whole[0, :2], whole[1], whole[2, :1]]))
    assert whole.unique().tolist() == [0, 2]


def test_each_site_and_each_call_of_one_has_a_mask_of_its_own():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.outside, self.blocks = (
                nn.Dropout(),
                nn.ModuleList(nn.Sequential(nn.PReLU(), nn.Dropout()) for _ in "ab"),
            )

        def forward(self, x):
            return [site(x) for _ in range(2) for site in (self.outside, F.dropout, *self.blocks)]

    masks = torch.stack(run_keyed(Twice(), torch.ones(3, 2000))[0]).flatten(1)
    assert (torch.corrcoef(masks) - torch.eye(8)).abs().max() < 0.06


@pytest.mark.parametrize("layer", [nn.AlphaDropout(), nn.GRU(4, 4, 2, dropout=0.5, batch_first=True)], ids=str)
def test_other_kinds_of_dropout_are_named(layer):
    assert run_keyed(nn.Sequential(nn.Identity(), layer), torch.ones(3, 5, 4))[1] == ["1"]


def test_attention_over_a_whole_packed_row_is_that_of_each_sample():
    class Attention(nn.Module):
        def forward(self, x, visible=None):
            return F.scaled_dot_product_attention(x, x, x, visible, 0.5)

    x, sample = torch.randn(1, 2, 9, 4), torch.tensor([0, 0, 1, 1, 1, 1, 1, 1, 2])
    packed, _ = run_keyed(Attention(), x, nn.Parameter((sample[:, None] == sample).float().log()), lengths=[2, 6, 1])
    torch.testing.assert_close(packed[:, :, 2:8], run_keyed(Attention(), x[:, :, 2:8], seeds=[2])[0])


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_a_result_has_the_strides_of_its_input_and_a_rate_may_be_a_tensor():
    x = torch.ones(3, 4, 5, 6).to(memory_format=torch.channels_last)
    dropped, _ = run_keyed(Calls(lambda x: F.dropout(x, torch.tensor(0.5))), x)
    assert dropped.stride() == x.stride()
    assert torch.equal(dropped, run_keyed(Calls(F.dropout), x.contiguous())[0])


def test_a_jacobian_and_a_forward_derivative_have_the_forwards_mask():
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(F.dropout(forward_ad.make_dual(x, x))).tangent

    def diagonal(x):
        return torch.autograd.functional.jacobian(F.dropout, x, vectorize=True).view(15, 15).diag().view_as(x)

    mask, *derivatives = (run_keyed(Calls(each), torch.ones(3, 5))[0] for each in (F.dropout, tangent, diagonal))
    assert all(torch.equal(each, mask) for each in derivatives)


def test_a_model_holds_nothing_of_gaccs_between_forwards():
    run_keyed(model := nn.Sequential(nn.Dropout()), torch.ones(3, 5))
    assert b"gacc" not in pickle.dumps(model)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside_and_around_a_users_compiled_code(reentrant):
    def whole(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    def again(function):
        return lambda x: checkpoint(function, x, use_reentrant=reentrant)

    def gradient(wrap):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 4, 0.3, batch_first=True), nn.Dropout())
        model, x = Calls(lambda x: F.dropout(wrap(lambda x: layers(x))(x))), torch.randn(3, 5, 4, requires_grad=True)
        model.blocks = layers
        out, unkeyed = run_keyed(model, x)
        out.square().sum().backward()
        assert unkeyed == []
        return x.grad

    for wrap in lambda f: again(whole(f)), lambda f: whole(again(f)):
        torch.compiler.reset()
        torch.testing.assert_close(gradient(wrap), gradient(lambda f: f))
    flat = Calls(whole(lambda x: F.dropout(x.flatten())))
    assert run_keyed(flat, torch.ones(3, 5))[1] == ["compiled code"]


def test_torch_is_as_it_was_outside_the_forward():
    model, x = nn.Sequential(nn.Dropout()), torch.ones(3, 50)
    run_keyed(model, x)
    torch.manual_seed(0)
    after = model(x)
    torch.manual_seed(0)
    assert torch.equal(after, torch.native_dropout(x, 0.5, True)[0])


def _watched_calls(config, world):
    job, calls, watch = build_job(config, world), [], KeyedDropout.__torch_function__
    with mock.patch.object(KeyedDropout, "__torch_function__", lambda *x: calls.append(x[1].__name__) or watch(*x)):
        Step(job).run(next(job.state.train.stream()), 0)
    return calls


def test_the_host_does_not_watch_inside_a_direct_layer():
    (calls,) = on_ranks(1, _watched_calls, SGD)
    assert calls.count("dropout") == 3
    assert not {"addmm", "mm", "index_select"} & set(calls)


@pytest.mark.slow
def test_compiled_blocks_draw_the_same_masks():
    plain, compiled = train_each(1, [SGD, SGD | {"compile": True, "activation_checkpointing": True}])
    assert_same_run(compiled, plain, 1e-5)


@pytest.mark.slow
def test_compiled_dropout_inside_a_function_that_may_run_it_again_is_refused():
    class Hidden(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.inner = torch.compile(nn.Sequential(nn.Tanh(), nn.Dropout(rate)), backend="aot_eager")

        def forward(self, x):
            return NestedBackward.Hide.apply(self.inner, x)

    x = torch.ones(3, 5, requires_grad=True)
    torch.testing.assert_close(run_keyed(Hidden(0.0), x)[0], x.tanh())
    with pytest.raises(InputError, match=r"Hide\.forward, whose backward may run it again"):
        run_keyed(Hidden(0.5), x)
