"""The rows of tokens that the base never learnt, on a user's own task, against a plain loop on the whole table."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from gacc.launcher.assembly.instantiate import make_model
from gacc.launcher.assembly.job import build_job
from gacc.launcher.checkpoint import directory
from gacc.launcher.config.schema import Lora
from gacc.launcher.model import lora, token_rows, unlearnt
from gacc.ops import fused, projected_loss
from tests import ranks
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import ALONE, go_each, rows, saved
from tests.launcher.model.test_lora import whole_batch
from tests.toys import Marked

LR = 0.002
RUN = {"task._target_": "tests.toys.Marked", "optimizer": "sgd", "optimizer.lr": LR, "clip.max_norm": None}
RUN |= {"lora.rank": 3}


class Matrix:
    def __init__(self, values):
        self.values = values
        self.longest = 0

    def fill(self, name, offset, out):
        self.longest = max(self.longest, len(out))
        out.copy_(self.values.flatten()[offset : offset + len(out)])


def learnt_table():
    """Rows with a common part, in groups of like meaning."""
    torch.manual_seed(0)
    return torch.randn(128) + torch.randn(50, 128).repeat(20, 1) + torch.randn(1000, 128)


@pytest.mark.parametrize(
    "never_learnt",
    [
        pytest.param(lambda table: table[7].expand(3, -1), id="equal"),
        pytest.param(lambda table: table[7] + 0.03 * torch.randn(3, 128), id="nearly equal"),
        pytest.param(lambda table: torch.stack([table[7] * 0, table.mean(0), torch.randn(128)]), id="one of a kind"),
        pytest.param(lambda table: 0.02 * torch.randn(3, 128), id="a small random start"),
        pytest.param(lambda table: 2 * torch.randn(3, 128), id="a large random start"),
    ],
)
def test_unlearnt_rows_are_found_a_slice_at_a_time(never_learnt, monkeypatch):
    monkeypatch.setattr(unlearnt, "_SLICE", 128 * 300)
    source, asked = Matrix(table := learnt_table()), [*range(10, 200), 500, 999]
    assert unlearnt.Table(source, "", 1000, 128).unlearnt(asked) == set()
    table[[12, 500, 999]] = never_learnt(table).clone()
    assert unlearnt.Table(source, "", 1000, 128).unlearnt(asked) == {12, 500, 999}
    assert source.longest <= 128 * 300


def test_rows_that_moved_together_from_their_random_start_are_found():
    table = learnt_table()
    table[100:113] = torch.randn(128) + 0.4 * torch.randn(13, 128)
    assert unlearnt.Table(Matrix(table), "", 1000, 128).unlearnt(range(90, 130)) == set(range(100, 113))


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_the_rows_of_a_model_that_learnt_a_few_of_its_tokens_are_told_apart(tied):
    torch.manual_seed(0)
    embedding, head = torch.nn.Embedding(300, 64), torch.nn.Linear(64, 300, bias=False)
    head.weight = embedding.weight if tied else head.weight
    model = torch.nn.Sequential(embedding, torch.nn.RMSNorm(64), torch.nn.Linear(64, 64), head)
    for table in embedding, head:
        torch.nn.init.normal_(table.weight, std=0.02)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    tokens = torch.arange(40)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
        optimizer.step()
    found = unlearnt.Table(Matrix(head.weight.detach()), "", 300, 64).unlearnt(range(60))
    assert found == set(range(40, 60))


def test_no_row_stands_out_in_a_table_that_is_all_random():
    torch.manual_seed(0)
    assert unlearnt.Table(Matrix(torch.randn(1000, 128)), "", 1000, 128).unlearnt(range(1000)) == set()


@pytest.mark.parametrize("chunk", [1 << 20, 2 * 40])
@pytest.mark.parametrize("hidden_learns", [True, False])
def test_the_fused_loss_has_the_gradients_of_the_whole_head(chunk, hidden_learns, monkeypatch):
    monkeypatch.setitem(projected_loss.CHUNK, "cpu", chunk)
    torch.manual_seed(0)
    whole, ids = nn.Linear(6, 40), [31, 2, 17]
    head = copy.deepcopy(whole).requires_grad_(False)
    token_rows.add([head], ids, 1.0)
    whole.weight.data[ids] += nn.init.normal_(head.lora_rows).detach()
    hidden = torch.randn(9, 6, requires_grad=hidden_learns)
    labels = torch.tensor([2, 31, -100, 5, 17, 2, 0, 39, 8])
    leaves = [hidden] * hidden_learns
    expected = F.cross_entropy(whole(hidden), labels, reduction="sum")
    of_table, *of_hidden = torch.autograd.grad(3 * expected, [whole.weight, *leaves])
    monkeypatch.setattr(token_rows.token_rows, "merged", None)  # The whole table is never made.
    loss = fused.linear_cross_entropy(hidden, head, labels)
    gradients = torch.autograd.grad(3 * loss, [head.lora_rows, *leaves])
    torch.testing.assert_close([loss, *gradients], [expected, of_table[ids], *of_hidden])
    assert fused.linear_argmax(hidden, head).equal(whole(hidden).argmax(-1))
    with torch.no_grad():
        torch.testing.assert_close(fused.linear_cross_entropy(hidden, head, labels), expected)


class Normed(nn.Embedding):
    def forward(self, ids):
        return F.normalize(super().forward(ids), dim=-1)


class ByHand(nn.Embedding):
    def forward(self, ids):
        return 2 * self.weight[ids]


@pytest.mark.parametrize("kind", [nn.Embedding, Normed, ByHand])
def test_an_embedding_keeps_its_own_forward(kind):
    whole, ids, tokens = kind(9, 4), [7, 1], torch.tensor([[1, 0, 7], [7, 8, 2]])
    layer = copy.deepcopy(whole).requires_grad_(False)
    token_rows.add([layer], ids, 1.0)
    whole.weight.data[ids] += nn.init.normal_(layer.lora_rows).detach()
    for each in whole, layer:
        each(tokens).sin().sum().backward()
    torch.testing.assert_close([layer(tokens), layer.lora_rows.grad], [whole(tokens), whole.weight.grad[ids]])


def plain_run(lr_scale):
    """Trains the whole table, with the gradient of all but two rows zeroed."""
    model = make_model(task := Marked(), 0, Lora(rank=3))
    table, losses = model.embed.weight.requires_grad_(), []
    adapters = [p for name, p in model.named_parameters() if lora.is_adapter(name)]
    optimizer = torch.optim.SGD([{"params": adapters}, {"params": [table], "lr": LR * lr_scale}], LR)
    model.embed.padding_idx = None
    for step in range(4):
        optimizer.zero_grad()
        (loss := task.loss(model, batch := whole_batch(task, 7 * step)) / task.count(batch)).backward()
        table.grad[:9] = 0
        optimizer.step()
        losses.append(loss.item())
    return losses, table.detach()


def chosen(run):
    return directory.open_path(run, "", ALONE).manifest.lora.token_rows


def losses_of(run):
    return [row["loss"] for row in rows(run) if row["kind"] == "train"]


@pytest.mark.slow
def test_only_those_rows_move_at_every_stage_and_across_a_resume(tmp_path):
    layouts = [{"sharding.stage": stage} for stage in range(4)] + [{"pipeline.stages": 2}]
    runs = [(tmp_path / str(index), RUN | layout) for index, layout in enumerate(layouts)]
    # The run keeps its rows, whatever the task would say now.
    resumed = [RUN | {"train.steps": 2, "sharding.stage": 3}, RUN | {"pipeline.stages": 2, "task.marks": [8]}]
    go_each(2, [*runs, *((tmp_path / "resumed", keys) for keys in resumed)])
    decided = chosen(tmp_path / "0")
    assert decided.ids == [9, 10]
    losses, table = plain_run(decided.lr_scales["embed.weight"])
    first = make_model(Marked(), 0).embed.weight
    assert (table - first).abs().max() > 0.01
    for run in [run for run, _ in runs] + [tmp_path / "resumed"]:
        assert losses_of(run) == pytest.approx(losses, abs=1e-5), run
        assert gacc_here("export", run, run / "out").status == 0
        exported = load_file(run / "out/model.safetensors")["embed.weight"]
        assert exported[:9].equal(first[:9])
        torch.testing.assert_close(exported, table)


def test_the_rows_have_no_decay_and_are_left_to_adamw():
    keys = {"optimizer": "muon", "optimizer.lr_multipliers": {"lora_rows": 0.5}, "precision": "bf16"}
    job = build_job(ranks.configure(RUN | keys), ALONE)
    assert job.summary["token rows"].startswith("the base never learnt 9 10, so their rows train, in embed.weight at")
    (piece,) = (piece for piece in job.state.shard.pieces if not piece.name.startswith("blocks"))
    assert (piece.name, len(piece.master), list(piece.moments)) == ("embed.lora_rows", 14, ["exp_avg", "exp_avg_sq"])
    assert job.state.shard.rules[piece.name] == (False, 0.5 * job.state.lora.token_rows.lr_scales["embed.weight"])


@pytest.mark.parametrize("keys", [{"lora.also_train": ["embed"]}, {"lora.targets": ["head"]}, {"task.marks": [3]}])
def test_a_table_that_trains_otherwise_or_is_learnt_gets_no_rows(keys):
    job = build_job(ranks.configure(RUN | keys), ALONE)
    assert job.state.lora.token_rows is None and "token rows" not in job.summary


@pytest.mark.parametrize("optimizer", [{}, {"optimizer": "adamw", "checkpoint.init_moments": True}])
def test_a_run_from_an_adapter_inherits_its_rows_and_adds_its_own(optimizer, tmp_path, caplog):
    first, second = tmp_path / "first", tmp_path / "second"
    more = {"checkpoint.init_from": str(first), "task.marks": [8], "optimizer.lr": 0, "train.steps": 1}
    go_each(1, [(first, RUN | {"optimizer": optimizer.get("optimizer", "sgd")}), (second, RUN | optimizer | more)])
    before, after = (saved(run)["weights/embed.lora_rows"] for run in (first, second))
    assert chosen(second).ids == [9, 10, 8] and after[:2].equal(before) and before.all() and not after[2].any()
    assert not caplog.messages


@pytest.mark.filterwarnings("ignore::UserWarning", "error:Found .* adapter keys")
def test_peft_gives_the_merged_model_of_a_tied_head_whose_bias_trains_too(tmp_path):
    peft = pytest.importorskip("peft")
    go_each(1, [(run := tmp_path / "run", RUN | {"lora.also_train": ["head.bias"]})])
    for name, *flags in ("merged",), ("adapter", "--adapter"):
        assert gacc_here("export", run, tmp_path / name, *flags).status == 0
    merged, ids = make_model(Marked(), 0), torch.arange(11)
    merged.load_state_dict(load_file(tmp_path / "merged/model.safetensors"))
    adapted = peft.PeftModel.from_pretrained(make_model(Marked(), 0), tmp_path / "adapter")
    torch.testing.assert_close(adapted(ids), merged(ids))


def test_the_moving_average_has_the_rows(tmp_path):
    go_each(1, [(run := tmp_path / "run", RUN | {"ema.decay": 0.5})])
    average = directory.open_path(run, "", ALONE).whole("embed.lora_rows", "weights_ema")
    assert gacc_here("export", run, tmp_path / "out", "--ema").status == 0
    change = load_file(tmp_path / "out/model.safetensors")["embed.weight"] - make_model(Marked(), 0).embed.weight
    torch.testing.assert_close(change[9:], average)
    assert not torch.allclose(average, saved(run)["weights/embed.lora_rows"])


def test_a_checkpoint_of_format_3_resumes(tmp_path):
    """The fixture is two updates of RUN on two ranks. It stands for users' runs: never make it anew."""
    old = shutil.copytree(Path(__file__).parents[1] / "checkpoint/format-3", tmp_path / "old")
    go_each(1, [(old, RUN)])
    assert losses_of(old) == pytest.approx(plain_run(chosen(old).lr_scales["embed.weight"])[0], abs=1e-5)
    assert json.loads((old / "checkpoints/step-4/manifest.json").read_text())["format"] == 3
