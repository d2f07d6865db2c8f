import pytest
import torch

from gacc.launcher.checkpoint import staging
from tests.ranks import DEVICE


@pytest.mark.parametrize("slab", [8, 64, 1 << 24])
def test_the_copy_is_exact_and_wastes_less_than_a_slab(monkeypatch, slab):
    monkeypatch.setattr(staging, "SLAB_BYTES", slab)
    dtypes = (torch.bool, torch.float64, torch.bfloat16, torch.float32, torch.uint8, torch.int64)
    tensors = {(dtype, n): torch.arange(n, device=DEVICE).to(dtype) for dtype in dtypes for n in (0, 1, 3, 129)}
    copies = staging.copy_to_host(tensors, pinned=DEVICE == "cuda")
    expected = {key: tensor.cpu().clone() for key, tensor in tensors.items()}
    for tensor in tensors.values():
        tensor.zero_()
    torch.testing.assert_close({key: torch.cat(chunks) for key, chunks in copies.items()}, expected, rtol=0, atol=0)
    slabs = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for chunks in copies.values() for x in chunks}
    assert sum(slabs.values()) <= sum(tensor.nbytes + 8 for tensor in tensors.values()) + 8
