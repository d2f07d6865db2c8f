"""`gacc export --adapter` is refused where `peft` would give another model, and rounding says what it loses."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from gacc.launcher.assembly.instantiate import make_model
from gacc.launcher.checkpoint import manifest
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import go, go_each
from tests.toys import Awkward

peft = pytest.importorskip("peft")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Spelt(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.layer = {"doubled": Doubled, "spelt": Spelt}.get(kind, nn.Linear)(8, 8)
        if kind == "shared":
            self.again = self.layer
        if kind.startswith("encoder"):
            layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=kind == "encoder")
            self.layer = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, x):
        if self.kind == "read":
            return F.linear(x, self.layer.weight)
        if self.kind == "tied":
            return self.layer(x).tanh() @ self.layer.weight
        if self.kind == "dtype":
            return self.layer(x.to(self.layer.weight.dtype))
        return self.again(self.layer(x)) if self.kind == "shared" else self.layer(x)


class Regression:
    def __init__(self, kind):
        self.kind = kind

    def model(self):
        return Net(self.kind)

    def dataset(self, split):
        return torch.randn(14, 3, 8, generator=torch.Generator().manual_seed(0)) if split == "train" else None

    def collate(self, samples, seeds):
        return {"x": torch.stack(samples)}

    def count(self, batch):
        return len(batch["x"])

    def loss(self, model, batch):
        return (model(batch["x"]) - batch["x"].sin()).square().sum()


def rewrite_faults(run, faults):
    (folder,) = (run / "checkpoints").iterdir()
    found = manifest.read(folder)
    found.lora.peft_faults = faults
    (folder / manifest.FILE).write_text(found.text())


@pytest.mark.parametrize(
    ("kind", "targets", "is_refused"),
    [
        ("encoder", None, True),
        ("encoder", ["linear"], True),
        ("encoder, sequence first", ["out_proj"], True),
        ("encoder, sequence first", ["linear"], False),
        ("read", None, True),
        ("tied", None, True),
        ("dtype", None, False),
        ("shared", None, True),
        ("doubled", None, True),
        ("spelt", None, False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_refused_just_where_peft_gives_another_model(kind, targets, is_refused, tmp_path, caplog):
    keys = {"task._target_": f"{__name__}.Regression", "task.kind": kind, "lora.rank": 2, "lora.targets": targets}
    go(1, run := tmp_path / "run", keys | {"optimizer.lr": 0.05, "train.steps": 2})
    for out in tmp_path / "noted by the run", tmp_path / "as a release left it":
        done = gacc_here("export", run, out, "--adapter")
        assert (done.status, out.exists()) == ((2, False) if is_refused else (0, True)), done.err
        assert "for the merged model" in done.err if is_refused else not caplog.messages
        rewrite_faults(run, None)
    rewrite_faults(run, {})
    for name, *flags in ("merged",), ("forced", "--adapter"):
        assert gacc_here("export", run, tmp_path / name, *flags).status == 0
    merged, x = make_model(Regression(kind), 0), torch.randn(2, 3, 8)
    merged.load_state_dict(load_file(tmp_path / "merged/model.safetensors"))
    theirs = peft.PeftModel.from_pretrained(make_model(Regression(kind), 0), tmp_path / "forced")
    with torch.no_grad():
        assert torch.allclose(theirs.eval()(x), merged.eval()(x), atol=1e-4) != is_refused


def test_a_released_checkpoint_with_plain_layers_gives_its_adapter(tmp_path, caplog):
    old = shutil.copytree(Path(__file__).parents[1] / "checkpoint/format-2", tmp_path / "old")
    done = gacc_here("export", old, tmp_path / "out", "--adapter")
    assert (done.status, caplog.messages) == (0, [])
    assert "trainable_token_indices" not in json.loads((tmp_path / "out/adapter_config.json").read_text())


def test_rounding_a_merged_export_says_how_much_is_lost(tmp_path, caplog):
    go_each(1, [(run := tmp_path / "run", {"lora.rank": 2, "lora.targets": ["up"], "optimizer.lr": 2e-4})])
    dtypes = "fp32", "bf16"
    assert [gacc_here("export", run, tmp_path / dtype, "--dtype", dtype).status for dtype in dtypes] == [0, 0]
    (said,) = caplog.messages
    names = [f"blocks.{block}.up.weight" for block in range(3)]
    states = make_model(Awkward(), 0).state_dict(), *(load_file(tmp_path / x / "model.safetensors") for x in dtypes)
    base, exact, rounded = (torch.cat([state[name].flatten() for name in names]) for state in states)
    undone = (rounded == base.bfloat16())[exact != base].float().mean()
    error = (rounded.float() - base.bfloat16().float() - (exact - base)).norm() / (exact - base).norm()
    assert 0.2 < undone < 1 and re.findall(r"\d+%", said) == [f"{undone:.0%}", f"{error:.0%}"]
    assert "--dtype fp32" in said and "--adapter" in said
