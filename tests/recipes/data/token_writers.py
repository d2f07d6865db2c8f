"""Writes ids as each tool does."""

import struct

import numpy as np


def nanogpt(path, ids, dtype="uint16"):
    np.asarray(ids, dtype).tofile(path := path.with_suffix(".bin"))
    return path


def llmc(path, ids, dtype="uint16"):
    header = np.zeros(256, np.int32)
    header[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(ids)
    (path := path.with_suffix(".bin")).write_bytes(header.tobytes() + np.asarray(ids, dtype).tobytes())
    return path


def megatron(path, ids, dtype="uint16"):
    lengths = np.array([len(part) for part in np.array_split(ids, 7)], np.int32)
    places = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"uint16": 8, "int32": 4, "uint8": 1}[dtype], 7, 8)
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + places.tobytes() + np.arange(8).tobytes())
    return nanogpt(path, ids, dtype)


def npy(path, ids, dtype="int64"):
    np.save(path := path.with_suffix(".npy"), np.asarray(ids, dtype))
    return path
