import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gacc.ops.layout import TensorSpec, lay_out
from gacc.ops.owners import slices_in
from gacc.ops.placement import Placement


@st.composite
def placements(draw):
    parts = draw(st.integers(2, 4))
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    dim = draw(st.integers(0, len(shape) - 1))
    is_uneven = dim == 0 and draw(st.booleans())
    shape[dim] = (shape[dim] + 1) * parts - is_uneven
    return Placement("tensor", tuple(shape), dim, parts, draw(st.integers(0, parts - 1)))


@given(placements(), st.data())
def test_any_slice_of_a_part_has_the_indices_that_chunking_the_whole_gives(placement, data):
    whole = torch.arange(torch.Size(placement.shape).numel())
    part = whole.view(placement.shape).chunk(placement.parts, placement.dim)[placement.index]
    assert torch.equal(placement.part_of(whole), part)

    start = data.draw(st.integers(0, part.numel() - 1))
    wanted = part.flatten()[start : data.draw(st.integers(start + 1, part.numel()))]
    runs = placement.runs
    first = runs.whole_index(start)
    assert (first, runs.local_index(first)) == (wanted[0], start)
    found = torch.full_like(wanted, -1)
    for local, in_whole in runs.pairs(found, start, whole[first : wanted[-1] + 1], first):
        local.copy_(in_whole)
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("index", [0, 1])
def test_groups_are_cut_one_by_one(index):
    blocks = torch.arange(24).view(12, 2)
    placement = Placement("tensor", (12, 2), 0, 2, index, groups=3)
    assert torch.equal(placement.part_of(blocks), blocks.view(3, 2, 2, 2)[:, index].flatten(0, 1))


def test_ranks_with_uneven_parts_have_alike_buckets_and_agree_on_the_slices():
    def buckets(index):
        shapes = {"table": (257, 64), "matrix": (64, 64)}
        tensors = [
            TensorSpec(name, shape, torch.float32, placement=Placement("tensor", shape, 0, 4, index))
            for name, shape in shapes.items()
        ]
        return lay_out(tensors, [tensors], 2)

    (first,), (last,) = buckets(0), buckets(3)
    assert (first.numel, first.offsets) == (last.numel, last.offsets)
    slices = slices_in([first])
    assert slices == slices_in([last])
    assert sum(each.length for each in slices["table"]) == 257 * 64
