"""Reading a checkpoint's parts, and `gacc export`'s files."""

import json
import os
import resource
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from gacc.launcher.checkpoint import directory, export, tensor_file
from gacc.launcher.checkpoint.destination import Destination
from gacc.launcher.checkpoint.lazy_state import INDEX, WHOLE, LazyState
from gacc.launcher.errors import InputError
from gacc.launcher.io.export_files import RECORD
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import ALONE, go
from tests.ranks import on_ranks

ODD = {
    "scalar": torch.tensor(1.5),
    "empty": torch.zeros(0, 3),
    "flags": torch.tensor([True, False, True]),
    "turned": torch.arange(6.0).view(2, 3).t(),
    "strided": torch.arange(9)[::3],
    "expanded": torch.tensor(7, dtype=torch.int16).expand(2, 2),
    "large": torch.full((5,), 1e6),
}
WIDE = 3_000_000


class OddTask:
    def model(self):
        model = nn.ModuleDict({"used": nn.Linear(3, 50), "wide": nn.Embedding(WIDE, 4).requires_grad_(False)})
        for name, tensor in ODD.items():
            model.register_buffer(name, tensor)
        return model

    def dataset(self, split):
        return range(7) if split == "train" else None

    def collate(self, samples, seeds):
        return {"x": torch.ones(len(samples), 3)}

    def count(self, batch):
        return len(batch["x"])

    def loss(self, model, batch):
        return model["used"](batch["x"]).sum()

    def export(self, state, folder):
        (folder / "kind").write_text(type(state).__name__)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    go(2, folder, {"task._target_": f"{__name__}.OddTask", "train.steps": 1})
    return folder


def read(folder):
    """The folder's tensors, found as a loader finds them. It must hold no other file."""
    files = [WHOLE]
    if not (folder / WHOLE).exists():
        index = json.loads((folder / INDEX).read_text())
        files = sorted(set(index["weight_map"].values()))
        assert index["weight_map"] == {name: file for file in files for name in load_file(folder / file)}
    assert {path.name for path in folder.iterdir()} == {RECORD, *files, *([] if files == [WHOLE] else [INDEX])}
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}, len(files)


def assert_same(found, expected):
    assert {name: x.dtype for name, x in found.items()} == {name: x.dtype for name, x in expected.items()}
    assert [name for name in found if not found[name].equal(expected[name])] == []


def test_each_sharding_replaces_the_one_before(run, tmp_path):
    reader = directory.open_path(run, "", ALONE)
    expected = {name: reader.whole(name) for name in reader.manifest.tensors} | ODD
    for flags, count in (
        ("--shard-size=600B", 4),
        ("--shard-size=1MiB", 2),
        ("--dtype=fp32", 1),
        ("--shard-size=1MB", 2),
    ):
        assert gacc_here("export", run, tmp_path, "--plain", flags).status == 0
        found, files = read(tmp_path)
        assert files == count
        assert_same(found, expected)


def test_an_export_that_fails_part_way_leaves_the_earlier_one(run, tmp_path):
    assert gacc_here("export", run, tmp_path, "--plain", "--shard-size=600B").status == 0
    before = read(tmp_path)[0]
    for size in ("600B", "1MB", "1GB"):
        assert gacc_here("export", run, tmp_path, "--plain", "--dtype=fp16", "--shard-size", size).status == 2
        assert_same(read(tmp_path)[0], before)


def test_rounding_changes_only_floating_point_tensors_and_refuses_an_overflow(run, tmp_path):
    assert gacc_here("export", run, tmp_path, "--plain", "--dtype=bf16").status == 0
    reader = directory.open_path(run, "", ALONE)
    expected = {name: reader.whole(name) for name in reader.manifest.tensors}
    refused = gacc_here("export", run, tmp_path, "--plain", "--dtype=fp16")
    assert (refused.status, "cannot hold large, which has the value 1e+06" in refused.err) == (2, True)
    expected = {name: x.bfloat16() if x.is_floating_point() else x for name, x in expected.items()}
    assert_same(read(tmp_path)[0], expected)


def test_a_user_s_export_gets_a_dict_and_no_shard_size(run, tmp_path):
    assert gacc_here("export", run, tmp_path).status == 0
    assert (tmp_path / "kind").read_text() == "dict"
    for size, message in (
        ("1GB", "has no effect on the task's own"),
        *((bad, "cannot be") for bad in ("2", "0GB", "xGB")),
    ):
        refused = gacc_here("export", run, tmp_path / "out", "--shard-size", size)
        assert (refused.status, message in refused.err, (tmp_path / "out").exists()) == (2, True, False)


def test_transformers_loads_the_shards(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
    model.config.save_pretrained(tmp_path)
    LazyState(LazyState.of(model.state_dict()).tensors, 600).save(tmp_path)
    assert not (tmp_path / WHOLE).exists()
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def growth(_, world, run, out):
    reader, found = directory.open_path(run, "", world), []
    for dtype in ("bf16", "bf16", None):  # The first one pages torch's code in.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident("VmRSS")
        export.export(reader, Destination(out, reader, "plain"), dtype=dtype)
        found.append(resident("VmHWM") - before)
    return found[1:]


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_an_export_holds_little_more_than_its_largest_tensor(run, tmp_path):
    ((rounded, exact),) = on_ranks(1, growth, {}, run, tmp_path)
    assert max(rounded, exact) < 1.25 * 16 * WIDE


def test_a_run_is_read_into_any_dtype_and_strides(run, monkeypatch):
    monkeypatch.setattr(tensor_file, "CHUNK_BYTES", 28)
    reader = directory.open_path(run, "", ALONE)
    for out in (torch.zeros(140), torch.zeros(140, dtype=torch.float64), torch.zeros(280)[::2]):
        reader.fill("used.weight", 5, out)
        assert out.equal(reader.whole("used.weight").view(-1)[5:145].to(out.dtype))
        assert out.untyped_storage().resizable()


def test_a_reader_keeps_within_the_limit_on_open_files_and_closes_them(run, monkeypatch):
    def opened():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(run))]

    expected = directory.open_path(run, "", ALONE).whole("used.weight")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2, 2))
    reader = directory.open_path(run, "", ALONE)
    assert reader.whole("used.weight").equal(expected)
    assert len(opened()) == 1
    del reader
    assert not opened()


def test_a_part_that_is_cut_short_after_its_check_is_an_error(run, tmp_path):
    folder = shutil.copytree(run / "checkpoints/step-1", tmp_path / "step-1")
    reader = directory.open_path(folder, "", ALONE)
    for part in folder.glob("part-*"):
        os.truncate(part, 8)
    with pytest.raises(InputError, match="removed or changed while it was read"):
        reader.whole("used.weight")
