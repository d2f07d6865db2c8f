"""Users' `state_dict()`s as bytes and as text, in a form that loads without running any code."""

import base64
import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],  # The functions that rebuild an array and a scalar have no public names.
    np.float64().__reduce__()[0],
    *(type(np.dtype(code)) for code in "?bhilqBHILQefd"),
]
"""What `torch.load` must allow to read NumPy's arrays and numbers."""


class Unstorable(Exception):
    """A state holds something other than plain values, tensors and NumPy's numbers."""


def to_bytes(value: Any) -> Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def from_bytes(stored: Tensor | bytes) -> Any:
    """Loads what `to_bytes` gave, with its tensors on the CPU. Meta tensors stay so."""
    raw = stored if isinstance(stored, bytes) else stored.numpy().tobytes()
    with torch.serialization.safe_globals(_NUMPY):
        return torch.load(io.BytesIO(raw), "cpu", weights_only=True)


def to_text(value: Any) -> str:
    """A value as text for the manifest, once it is clear that it loads again."""
    try:
        stored = to_bytes(value)
        from_bytes(stored)
    except (pickle.PickleError, TypeError, AttributeError):
        raise Unstorable(
            "holds more than numbers, text, tensors and NumPy arrays, in lists, tuples, sets and plain dicts"
        ) from None
    return base64.b64encode(stored.numpy().tobytes()).decode()


def from_text(text: str) -> Any:
    return from_bytes(base64.b64decode(text))
