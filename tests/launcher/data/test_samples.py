import collections
import dataclasses
import pickle
import types

import numpy as np
import pytest
import torch

from gacc.launcher.data import samples

Record = dataclasses.make_dataclass("Record", ["value"], slots=True)
FORMS = {
    "text": str,
    "ids": lambda n: [1, n],
    "array": lambda n: (np.full(3, n), None),
    "strided": lambda n: torch.full((4, 4), float(n)).T[1, :1],
    "bf16": lambda n: {"x": [torch.tensor(n, dtype=torch.bfloat16)]},
    "mapping": lambda n: collections.UserDict(ids=[n], other=object()),
    "dataclass": Record,
    "namespace": lambda n: types.SimpleNamespace(value=n),
}


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
def test_a_digest_follows_the_contents(make):
    assert samples.digest(make(1)) == samples.digest(make(1)) != samples.digest(make(2))


def test_tensors_travel_without_what_they_are_views_of():
    table = torch.arange(10**6).view(1000, 1000)
    sent = [table[3, :4], table[:2, 5].bfloat16(), table[7, 7], table[:0], table[0, :2] > 0]
    raw = samples.pickled(sent)
    assert len(raw) < 2000
    torch.testing.assert_close(pickle.loads(raw), sent, rtol=0, atol=0)
