"""The meta device stands for a GPU, whose tensors the host cannot read."""

import pytest
import torch

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.parallel.dealing import Deal
from gacc.ops import host_copies

LABELS = torch.tensor([7, -100, 9, 3, 5])


def dealt(device, labels):
    tokens = torch.zeros(2, 6, dtype=torch.int64, device=device)
    indices = host_copies.send(torch.tensor([4, 5, 6, 10, 11]), device)
    return Deal(Group([0, 1], 0, None, True), tokens, indices, moves=True).by_slot(labels, -100)


@pytest.mark.parametrize("labels", [LABELS, host_copies.send(LABELS, torch.device("meta"))], ids=["host", "device"])
def test_the_host_still_knows_labels_that_were_dealt_on_a_device(labels):
    wanted = [9, 7, -100, 3, 5, -100]
    assert dealt(torch.device("cpu"), LABELS).tolist() == wanted
    assert host_copies.on_host(dealt(torch.device("meta"), labels)[3:]).tolist() == wanted[3:]
