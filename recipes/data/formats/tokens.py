"""Where the ids lie in a token file: a `.bin` of nanoGPT, llm.c or Megatron, or a `.npy`."""

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gacc.launcher.errors import InputError

_HEAD = 4096
_NPY = b"\x93NUMPY"
_LLMC = {20240520: "uint16", 20240801: "uint32"}
_LLMC_HEADER = 1024
_INDEX = struct.Struct("<9sQBQQ")
"""How Megatron's index starts: its magic bytes, version and type, and the numbers of sequences and of documents."""
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_CONTROL = re.compile("[\x01-\x08\x0e-\x1f]")


class TokenFile(NamedTuple):
    path: Path
    kind: str
    """What wrote the file, for messages."""
    dtype: np.dtype[Any]
    offset: int
    """The bytes before the first id."""
    length: int


def index_of(path: Path) -> Path:
    return path.with_suffix(".idx")


def is_token_file(path: Path, has_dtype: bool) -> bool:
    """Whether a file's name says that it holds ids. A `.bin` that is all text is text, unless it is given a type."""
    if path.suffix.lower() != ".bin":
        return path.suffix.lower() == ".npy"
    text = _head(path).decode(errors="replace").removesuffix("\ufffd")
    # Ids below 8,192 may pass for UTF-8, but then every second byte is a control character.
    is_text = {"\0", "\ufffd"}.isdisjoint(text) and len(_CONTROL.findall(text)) < len(text) / 4
    return has_dtype or index_of(path).exists() or not is_text


def locate(path: Path, dtype: str | None, key: str) -> TokenFile:
    """Reads a file's header or index, and checks it against the file's size and the `dtype` that `key` gives."""
    head = _head(path)
    size = path.stat().st_size
    magic, _, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if head.startswith(_NPY):
        found = _npy(path)
    elif index_of(path).exists():
        found = _megatron(path)
    elif magic in _LLMC:
        found = TokenFile(path, "llm.c", np.dtype(_LLMC[magic]), _LLMC_HEADER, count)
    else:
        found = _headerless(path, head, size, dtype, key)
    if dtype and found.dtype.name != dtype:
        raise InputError(f"{key}={dtype}, but {path} is a {found.kind} file of {found.dtype.name}. Leave the key out.")
    expected = found.offset + found.length * found.dtype.itemsize
    if size != expected:
        raise InputError(
            f"{path} has {size:,} bytes, and its {found.kind} header or index gives {found.length:,} ids of "
            f"{found.dtype.name}, which take {expected:,}. Copy or write the file again."
        )
    if not found.length:
        raise InputError(f"{path} is empty. Give a file with tokens in it.")
    return found


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def _headerless(path: Path, head: bytes, size: int, dtype: str | None, key: str) -> TokenFile:
    if dtype is None and size and path.suffix.lower() == ".npy":
        raise InputError(f"{path} has no NumPy header. If it holds bare ids, as OLMo's files do, set {key}.")
    id_type = np.dtype(dtype or "uint16")
    if size % id_type.itemsize:
        raise InputError(
            f"{path} has {size:,} bytes, which is no whole number of {id_type.name} ids. Set {key} to the file's type, "
            "or copy it again."
        )
    halves = np.frombuffer(head, id_type)
    if dtype is None and len(halves) >= 32 and halves[1::2].max() < 16 <= halves[::2].max():
        raise InputError(
            f"{path} looks like ids of 32 bits or more: as uint16, every second one is nearly 0. "
            f"Set {key}=uint32, or whichever type it has."
        )
    return TokenFile(path, "headerless", id_type, 0, size // id_type.itemsize)


def _npy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError, OverflowError) as error:
        raise InputError(f"{path} is not a whole NumPy array of ids ({error}). Copy or save it again.") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        order = "" if array.flags.c_contiguous else " in Fortran's order"
        raise InputError(
            f"{path} holds {array.dtype} of the shape {array.shape}{order}. Save integer ids, as a vector or as rows."
        )
    return TokenFile(path, "NumPy", array.dtype, array.offset, array.size)


def _megatron(path: Path) -> TokenFile:
    """The sequences lie one after another, so the last one's place and length give the number of ids."""
    index = index_of(path)
    magic, version, code, sequences, documents = _INDEX.unpack_from(_head(index).ljust(_INDEX.size, b"\0"))
    if magic != _INDEX_MAGIC or version != 1 or code not in _INDEX_TYPES:
        raise InputError(f"{index} is not Megatron's index of integer ids, in version 1. Write it again, or move it.")
    if index.stat().st_size < _INDEX.size + 12 * sequences + 8 * documents:
        raise InputError(f"{index} is cut short: it cannot hold its {sequences:,} sequences. Copy it again.")
    id_type = np.dtype(_INDEX_TYPES[code])
    count = 0
    if sequences:
        (length,) = np.fromfile(index, "<i4", 1, offset=_INDEX.size + 4 * (sequences - 1))
        (start,) = np.fromfile(index, "<i8", 1, offset=_INDEX.size + 4 * sequences + 8 * (sequences - 1))
        count = int(start) // id_type.itemsize + int(length)
    return TokenFile(path, "Megatron", id_type, 0, count)
