import pytest
import torch

from gacc.launcher.checkpoint import staging, tensor_file
from gacc.launcher.cluster import machine
from gacc.launcher.config.schema import Checkpoint
from tests.ranks import DEVICE


@pytest.mark.parametrize("slab", [8, 64, 1 << 24])
@pytest.mark.parametrize("limit", [0, 1, 1100, 1 << 30])
def test_a_snapshot_is_exact_and_copies_no_more_than_its_limit(monkeypatch, slab, limit):
    monkeypatch.setattr(staging, "SLAB_BYTES", slab)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 64)
    dtypes = (torch.bool, torch.float64, torch.bfloat16, torch.float32, torch.uint8, torch.int64)
    tensors = [torch.arange(2 * n, device=DEVICE).to(dtype)[::2] for dtype in dtypes for n in (0, 1, 3, 129)]
    expected = b"".join(bytes(tensor_file.raw(tensor.cpu().clone())) for tensor in tensors)
    snapshot = staging.Snapshot(tensors, limit, torch.device(DEVICE))
    found, copied, slabs = b"", 0, {}
    for chunk in snapshot:
        if snapshot._released.is_set():
            for tensor in tensors:
                tensor.zero_()
            copied += chunk.nbytes
            slabs[chunk.untyped_storage().data_ptr()] = chunk.untyped_storage().nbytes()
        found += tensor_file.raw(chunk)
    assert found == expected
    assert min(limit, len(expected)) - 8 < copied <= limit
    assert sum(slabs.values()) <= copied + 8 * len(tensors) + 8
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)


def test_the_default_is_small_on_a_cpu_and_half_of_the_host_s_memory_on_a_gpu():
    limits = [staging.limit(Checkpoint(), device, lambda: 2**40) for device in ("cpu", "cuda")]
    assert limits == [2**26, 2**39]
    assert staging.limit(Checkpoint(staging_mb=1.5), "cuda", lambda: 2**40) == 3 * 2**19


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_the_host_s_memory_is_that_which_the_job_was_given(tmp_path, line, file):
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/\n{line}\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.usable_memory(tmp_path, tmp_path / "own") > 2**28
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("4096\n")
    assert machine.usable_memory(tmp_path, tmp_path / "own") == 4096
