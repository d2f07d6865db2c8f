"""What Linux counts for this process."""

from pathlib import Path


def _counter(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


def bytes_written() -> int:
    """gloo sends with writev, so this is also the process's traffic."""
    return _counter("io", "wchar")


def peak_resident_bytes() -> int:
    return 1024 * _counter("status", "VmHWM")
