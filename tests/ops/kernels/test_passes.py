import pytest
import torch

from gacc.ops.kernels import passes
from gacc.ops.optimizers import Lamb, Sgd
from gacc.ops.shard import Piece, Rule, Update
from tests.ops.scratch import DEVICE, shard


def test_the_launches_do_not_grow_with_the_tensors(monkeypatch):
    launches = []

    class Counted:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: launches.append(grid)

    for name in ("norm_kernel", "adam_kernel", "total_kernel"):
        monkeypatch.setattr(passes, name, Counted())
    for tensors in (2, 200):
        launches.clear()
        many = shard("triton", Lamb(), [10] * tensors)
        many.passes.grad_norms(1.0)
        Lamb().step(many, Update(1, 0.1, 1.0, frozenset(many.rules)))
        assert len(launches) == 5


def test_both_sides_of_element_2_to_the_31_are_right():
    """Only the chunks at the boundary run, so the pages of the rest are never touched."""
    edge, near = 2**31, passes.BLOCK
    grad, master = (torch.empty(edge + near + 5, dtype=dtype, device=DEVICE) for dtype in (torch.float16, None))
    grad[edge - near :] = 2.0
    master[edge - near - 1 :] = 1.0
    kernels = passes.TritonPasses([Piece("w", 0, grad, master)], {"w": Rule()}, DEVICE)
    (table,) = kernels._tables
    table.owners = table.owners[:3]
    table.pieces[0, 6] = 1 - edge // near
    kernels.sgd(Update(1, 0.25, 1.0, frozenset({"w"})), 0.0, 0.0)
    assert master[edge - near - 1] == 1
    assert master[edge - near :].eq(0.5).all()


@pytest.mark.gpu
def test_a_whole_tensor_of_more_than_2_to_the_31_elements():
    length = 2**31 + 12_345
    if torch.cuda.mem_get_info()[0] < 10 * length:
        pytest.skip("needs 22 GB of GPU memory")
    grad, master = (
        torch.full((length,), 2.0, dtype=torch.float16, device=DEVICE),
        torch.ones(length, device=DEVICE),
    )
    kernels = passes.TritonPasses([Piece("w", 0, grad, master)], {"w": Rule()}, DEVICE)
    assert kernels.grad_norms(1.0).item() == 4 * length
    kernels.sgd(Update(1, 0.25, 1.0, frozenset({"w"})), 0.0, 0.0)
    assert [bound.item() for bound in master.aminmax()] == [0.5, 0.5]


def test_a_misaligned_piece_is_refused():
    odd = torch.zeros(9, device=DEVICE)[1:]
    with pytest.raises(ValueError, match="16-byte"):
        passes.TritonPasses([Piece("w", 0, odd, odd)], {"w": Rule()}, DEVICE)


def test_a_rank_with_no_pieces_adds_zeros():
    empty = passes.TritonPasses([], {"w": Rule()}, DEVICE)
    assert empty.grad_norms(1.0).tolist() == [0]
    assert Sgd().moments == ()
