"""Reading and writing the parts of split tensors."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from gacc.launcher.model import placements
from gacc.ops.placement import Placement
from tests.launcher.checkpoint.runs import go, rows


class Counting:
    """Has only the tensor `here`, whose elements are their own indices."""

    def fill(self, name, offset, out):
        if name == "here":
            out.copy_(torch.arange(offset, offset + len(out)))


def test_a_part_is_read_in_chunks_and_one_that_the_source_lacks_stays(monkeypatch):
    monkeypatch.setattr(placements, "_CHUNK", 20)
    placement = Placement("tensor", (7, 9), 1, 3, 1)
    parts = placements.Parts(Counting(), {"here": placement, "elsewhere": placement})
    out = torch.zeros(17)
    for name in ("here", "elsewhere"):
        parts.fill(name, 2, out)
        assert torch.equal(out, torch.arange(63.0).view(7, 9)[:, 3:6].flatten()[2:19])


def keys_of_fixture(folder):
    (folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 40)
    data = {
        "path": str(folder / "text.txt"),
        "eval_path": str(folder / "text.txt"),
        "tokenizer": "bytes",
        "seq_len": 16,
    }
    model = {"layers": 1, "hidden": 4, "heads": 2, "ffn": 6}
    return {
        "task._target_": "gacc.recipes.llama.LlamaTask",
        "task.model": model,
        "task.data": data,
        "optimizer.lr": 0.05,
    }


def test_a_checkpoint_of_format_6_resumes(tmp_path):
    """Two updates under parallel.tensor=2. It stands for users' runs: never make it anew."""
    run = shutil.copytree(Path(__file__).parents[1] / "checkpoint/format-6", tmp_path / "run")
    assert json.loads((run / "checkpoints/step-2/manifest.json").read_text())["format"] == 6
    go(1, run, keys_of_fixture(tmp_path))
    assert [row["loss"] for row in rows(run) if row["kind"] == "train"] == pytest.approx(
        [5.549664, 5.466666, 5.178287, 4.884483], abs=1e-5
    )
    manifest = json.loads((run / "checkpoints/step-4/manifest.json").read_text())
    assert manifest["format"] == 1
    assert {len(entry) for part in manifest["checkpoint"]["parts"] for entry in part["entries"]} == {4}
