"""What a result holds for: the source, the machine, and whatever decides which tests skip."""

import hashlib
import os
from dataclasses import asdict, dataclass
from importlib import metadata

from benchmarks.gpu_check import ROOT

SOURCE = ("launcher", "ops", "recipes", "conf", "tests", "benchmarks")


@dataclass(frozen=True)
class Setup:
    source: str
    device: str
    gpus: int
    torch: str
    triton: str | None
    transformers: str | None
    shares_gpu: bool

    @property
    def name(self) -> str:
        return hashlib.sha256(repr(asdict(self)).encode()).hexdigest()[:8]

    def changes_from(self, earlier: "Setup") -> list[str]:
        """The changes that make the results of `earlier` stale."""
        before = asdict(earlier)
        now = asdict(self)
        fields = ("source", "device", "torch", "triton", "transformers")
        return [f"{field} was {before[field]} and is {now[field]}" for field in fields if before[field] != now[field]]


def source_digest() -> str:
    """A digest of the code and the configs. It does not ask git, since a copy of the tree may have no history."""
    paths = []
    for name in SOURCE:
        paths += (ROOT / name).rglob("*.py")
        paths += (ROOT / name).rglob("*.yaml")
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(bytes(path.relative_to(ROOT)) + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def current(tiny: bool) -> Setup | None:
    """This call's setup, or None if it needs a GPU and there is none."""
    device = "cpu"
    gpus = 0
    if not tiny:
        import torch

        if not torch.cuda.is_available():
            return None
        gpus = torch.cuda.device_count()
        device = f"{gpus} x {torch.cuda.get_device_name()}"
    versions = metadata.version("torch"), _version("triton"), _version("transformers")
    return Setup(source_digest(), device, gpus, *versions, bool(os.environ.get("GACC_TEST_SHARE_GPU")))
