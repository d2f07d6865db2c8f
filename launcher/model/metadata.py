"""Telling the torch functions that read a tensor's values from those that only describe it."""

from typing import Any

_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METADATA = {
    "size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_complex", "is_contiguous", "get_device",
    "untyped_storage", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "__len__", "__hash__",
    "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor",
}  # fmt: skip


def reads_values(func: Any) -> bool:
    """Whether a torch function may read a tensor's values, and not only such things as its shape."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):  # A property. One with no name is taken to read them.
        property_name = getattr(func.__self__, "__name__", None)
        return property_name is None or property_name in _VIEWS
    return name not in _METADATA
