"""QLoRA on a user's own task, against `peft` on the weights that `bitsandbytes` gives."""

import json
import random
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from gacc.launcher.assembly.instantiate import make_model
from gacc.launcher.assembly.job import build_job
from gacc.launcher.config.schema import Lora
from gacc.launcher.engine import backward
from gacc.launcher.errors import InputError
from gacc.launcher.model import blocks, frozen, lora, quantised, quantised_choice, quantising
from gacc.launcher.model.first_weights import FirstWeights
from gacc.launcher.model.quantising import Quantising
from gacc.ops import fused, nf4, nf4_product
from tests import ranks
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import ALONE, go_each, rows, saved
from tests.launcher.model.quantised_toys import Mixed, dequantised_weights
from tests.launcher.model.test_lora import RUN as LORA
from tests.launcher.model.test_lora import whole_batch, with_peft
from tests.toys import Awkward

RUN = LORA | {"lora.quantize": "nf4"}
TOYS = "tests.launcher.model.quantised_toys"


MATRICES = [
    *(f"blocks.{index}.{layer}.weight" for index in (0, 1) for layer in ("up", "down")),
    "blocks.0.idle.weight",
    *(f"blocks.2.{name}" for name in ("stack", "attention.in_proj_weight", "attention.out_proj.weight", "once.weight")),
]


def by_bitsandbytes(weight):
    theirs = pytest.importorskip("bitsandbytes.functional")
    return theirs.dequantize_4bit(*theirs.quantize_4bit(weight.contiguous(), quant_type="nf4", blocksize=64))


class Rounded(Mixed):
    def model(self):
        model = super().model()
        for name in MATRICES:
            weight = model.get_parameter(name).data
            weight.copy_(by_bitsandbytes(weight.view(-1, weight.size(-1))).view_as(weight))
        return model


def losses_of(run):
    return [row["loss"] for row in rows(run) if row["kind"] == "train"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3])
def test_any_task_trains_and_exports_as_peft_does_on_the_weights_of_bitsandbytes(size, tmp_path, caplog):
    peft = pytest.importorskip("peft")
    targets = ["blocks.1.up", "blocks.0.down"]
    layouts = [{}, {"ops.fused": False}, {"activation_checkpointing": "selective"}]
    if size > 1:
        layouts = [{"sharding.stage": stage} for stage in range(4)]
        layouts += [{"sharding.stage": 3, "activation_checkpointing": True, "accumulation.steps": 2}]
        layouts += [{"sharding.stage": 3, "offload.activations": True, "offload.optimizer": True}]
        layouts += [{"pipeline.stages": 3, "activation_checkpointing": "selective", "offload.optimizer": True}]
    cases = [{"task._target_": f"{TOYS}.{task}"} | layout for task in ("Mixed", "DeferredMixed") for layout in layouts]
    runs = [(tmp_path / str(index), RUN | {"lora.targets": targets} | keys) for index, keys in enumerate(cases)]
    losses, theirs = with_peft(Rounded(), targets)
    ids = whole_batch(Mixed())["ids"]
    for (run, keys), outcome in zip(runs, go_each(size, runs), strict=True):
        assert not isinstance(outcome, Exception), (keys, outcome)
        assert losses_of(run) == pytest.approx(losses, abs=1e-5), keys
        assert gacc_here("export", run, run / "merged").status == 0
        assert gacc_here("export", run, run / "adapter", "--adapter").status == 0
        assert "trained on NF4 weights. bitsandbytes leaves some of them in floats" in caplog.messages[-1]
        merged = make_model(Mixed(), 0)
        merged.load_state_dict(load_file(run / "merged/model.safetensors"))
        for model in merged, peft.PeftModel.from_pretrained(make_model(Rounded(), 0), run / "adapter"):
            torch.testing.assert_close(model(ids), theirs(ids), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "precision"), [(1, "fp32"), (3, "fp32"), (3, "bf16")])
def test_the_ranks_hold_the_weights_of_bitsandbytes_whatever_the_precision(size, precision):
    keys = {"task._target_": f"{TOYS}.DeferredMixed", "sharding.stage": 3, "precision": precision, "train.steps": 1}
    weights, is_sharded = ranks.train(size, RUN | keys, dequantised_weights).seen
    expected = make_model(Rounded(), 0).state_dict()
    assert weights.keys() == {*MATRICES, "blocks.2.again.weight"}
    torch.testing.assert_close(weights, {name: expected[name] for name in weights}, rtol=0, atol=0)
    assert is_sharded["blocks.1.up.weight_codes"] == is_sharded["blocks.2.stack_scales"] == (size > 1)


class Counted:
    def __init__(self, values):
        self.values, self.reads = values, []

    def fill(self, name, offset, out):
        self.reads.append(len(out))
        out.copy_(self.values[offset : offset + len(out)])


def test_any_slices_equal_the_whole_and_are_read_once_in_chunks(monkeypatch):
    monkeypatch.setattr(quantising, "CHUNK_BLOCKS", 3)
    values, draw = torch.randn(64 * 20 + 5), random.Random(0)
    whole = dict(zip(("w_codes", "w_scales"), nf4.quantise(values), strict=True))
    forms = {"w": quantised.Form((len(values),), torch.float32)}
    for _ in range(30):
        source = Quantising(Counted(values), forms)
        for name, expected in whole.items():
            start, stop = sorted(draw.choices(range(expected.numel() + 1), k=2))
            source.fill(name, start, out := expected.new_empty(stop - start))
            assert out.equal(expected.flatten()[start:stop])
    source = Quantising(counted := Counted(values), forms)
    for name, expected in whole.items():
        source.fill(name, 0, expected.new_empty(expected.numel()))
    assert sum(counted.reads) == len(values) and max(counted.reads) == 3 * 64


def test_a_tensor_that_is_made_whole_is_made_once_for_all_its_chunks(monkeypatch):
    monkeypatch.setattr(quantising, "CHUNK_BLOCKS", 1)
    monkeypatch.setattr(frozen, "BLOCK", 8)
    values, made = torch.randn(16, 16), []
    first = FirstWeights(lambda name, _: made.append(name) or values, nn.Linear(16, 16, device="meta"), 0)
    source = Quantising(first, {"weight": quantised.Form((16, 16), torch.float32)})
    source.fill("weight_codes", 0, codes := torch.empty(128, dtype=torch.uint8))
    frozen.digest(first, "weight", 256, read := torch.empty(256))
    assert codes.equal(nf4.quantise(values.flatten())[0].flatten()) and read.equal(values.flatten())
    assert made == ["weight"] * 2


def test_no_float_weight_waits_for_backward_whichever_module_reads_it(monkeypatch):
    storages = []

    def noting(make):
        def noted(*args):
            storages.append(weakref.ref((weight := make(*args)).untyped_storage()))
            return weight

        return noted

    def gradients(task, keys):
        keys = keys | {"task._target_": f"{TOYS}.{task}", "lora.targets": ["up", "own", "out_proj"]}
        root = build_job(ranks.configure(keys), ALONE).root
        adapters = [p for p in root.model.parameters() if p.requires_grad]
        for parameter in adapters:
            parameter.data.copy_(torch.arange(parameter.numel()).sin().view_as(parameter))
        storages.clear()
        loss = root.task.loss(root.model, whole_batch(root.task))
        kept = [storage for storage in storages if storage() is not None]
        return kept, len(storages), torch.autograd.grad(loss, adapters)

    monkeypatch.setattr(fused, "dequantised", noting(fused.dequantised))
    monkeypatch.setattr(lora, "merged", noting(lora.merged))
    kept, reads, found = gradients("Reading", RUN | {"ops.fused": False, "bucket.direct": False})
    assert reads > 0 and kept == []
    *_, expected = gradients("RoundedReading", LORA | {"ops.fused": False, "bucket.direct": False})
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_modules_that_read_weights_train_as_on_the_rounded_ones_at_stage_3():
    keys = {"lora.targets": ["up", "own", "out_proj"], "sharding.stage": 3}
    runs = []
    for layout in keys, keys | {"activation_checkpointing": True}:
        runs += [RUN | layout | {"task._target_": f"{TOYS}.Reading"}]
        runs += [LORA | layout | {"task._target_": f"{TOYS}.RoundedReading"}]
    first, *others = ranks.train_each(2, runs)
    for other in others:
        assert other.column("loss") == pytest.approx(first.column("loss"), abs=1e-5)


@pytest.mark.slow
def test_stage_3_tries_a_model_whose_base_is_in_16_bits():
    keys = {"task._target_": "tests.toys.Branches", "sharding.stage": 3, "train.steps": 1}
    exact, *rounded = ranks.train_each(2, [LORA | keys, *(run | keys | {"precision": "bf16"} for run in (LORA, RUN))])
    assert [result.warnings for result in rounded] == [exact.warnings] * 2


def test_a_quantised_layer_is_not_taken_for_a_checkpoint():
    weight = nf4.Weight(*nf4.quantise(torch.randn(64)), (8, 8), torch.float32)
    node = nf4_product.Product.apply(torch.randn(2, 8, requires_grad=True), weight, nf4.dequantise).grad_fn
    assert not backward._may_call_backward(node)


def chosen(model):
    return quantised_choice.choose(model.requires_grad_(False), blocks.listed(model))


def test_only_matrices_that_blocks_multiply_by_are_chosen():
    assert sorted(chosen(Mixed().model())) == sorted(MATRICES)
    block = nn.ModuleDict({"conv": nn.Conv1d(4, 4, 3), "table": nn.Embedding(9, 4), "rnn": nn.GRU(64, 64)})
    block.update({"norm": nn.LayerNorm((64, 64)), "gate": nn.Linear(4, 8), "shared": nn.Linear(4, 4)})
    block.wide, block.narrow, block.pos = (nn.Parameter(torch.ones(64, size)) for size in (64, 4, 64))
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Sequential(block)]), "outside": nn.Linear(4, 4)})
    model.outside.weight = block.shared.weight
    assert chosen(model) == ["blocks.0.0.wide", "blocks.0.0.gate.weight"]
    assert chosen(nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 2)})) == ["body.weight"]


def test_bad_input_is_named(tmp_path):
    cases = {
        r"lora\.quantize is set, and LoRA is off": {"lora.rank": None},
        r"lora\.quantize.*nf4": {"lora.quantize": "int8"},
        "has nothing to quantise": {"lora.targets": ["head"], "lora.also_train": ["blocks"]},
    }
    for words, keys in cases.items():
        with pytest.raises(InputError, match=words):
            build_job(ranks.configure(RUN | keys), ALONE)
    writing = RUN | {"task._target_": f"{TOYS}.Writing", "lora.targets": ["up"]}
    runs = [("a", RUN | {"train.steps": 1}), ("a", LORA), ("b", LORA | {"train.steps": 1}), ("b", RUN), ("c", writing)]
    _, without, _, late, written = go_each(1, [(tmp_path / name, keys) for name, keys in runs])
    assert "was trained with lora.quantize=nf4" in str(without) and "with lora.quantize=null" in str(late)
    assert "changed blocks.0.down.weight_codes" in str(written)


@pytest.mark.slow
def test_a_base_from_another_run_is_quantised_too(tmp_path):
    whole, first, unbroken = tmp_path / "whole", tmp_path / "first", tmp_path / "unbroken"
    for task in "Awkward", "Deferred":
        keys = RUN | {"task._target_": f"tests.toys.{task}", "checkpoint.init_from": str(whole), "sharding.stage": 3}
        go_each(2, [(whole, {}), (unbroken / task, keys), (first / task, keys | {"train.steps": 2})])
        go_each(1, [(first / task, keys)])
        torch.testing.assert_close(saved(first / task), saved(unbroken / task))
        assert gacc_here("export", first / task, tmp_path / task).status == 0
        model = make_model(Awkward(), 0)
        model.load_state_dict(load_file(tmp_path / task / "model.safetensors"))
        expected = by_bitsandbytes(saved(whole)["weights/blocks.0.idle.weight"])  # Its adapter is never used.
        assert model.blocks[0].idle.weight.equal(expected)
        go_each(1, [(first / task, keys | {"train.steps": 5})])
        loss = Awkward().loss(model, batch := whole_batch(Awkward(), 28)) / Awkward().count(batch)
        assert losses_of(first / task)[-1] == pytest.approx(loss.item(), abs=1e-5)


def test_a_checkpoint_of_format_4_resumes_and_exports(tmp_path):
    """The fixture is two updates of RUN over a kept base. It stands for users' runs: never make it anew."""
    old = shutil.copytree(Path(__file__).parents[1] / "checkpoint/format-4", tmp_path / "old")
    go_each(1, [(old, RUN)])
    assert losses_of(old) == pytest.approx([4.312352, 4.115513, 3.552931, 3.16359], abs=1e-5)
    assert json.loads((old / "checkpoints/step-4/manifest.json").read_text())["format"] == 4
    assert gacc_here("export", old, tmp_path / "out").status == 0


def test_a_plain_model_for_a_check_has_the_dequantised_weights():
    model = make_model(Mixed(), 0, Lora(rank=2, quantize="nf4", targets=["idle"]))
    exact = make_model(Mixed(), 0)
    assert model.blocks[2].stack.equal(nf4.round_(exact.blocks[2].stack))
    assert model.blocks[2].choose.weight.equal(exact.blocks[2].choose.weight)
