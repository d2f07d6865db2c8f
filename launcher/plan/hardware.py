"""The ranks and the device that a plan is for, which need not be this machine's."""

import math
import re
from dataclasses import dataclass

from gacc.launcher.cluster import machine
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.report.gpus import GPUS, peak_tflops

USABLE = 0.9
"""The share of a GPU that tensors may take. The rest is for the CUDA context, NCCL and fragmentation.

A node's RAM is judged alike. The rest of that is for Python, torch and the data.
"""
_UNITS = {"m": 2**20, "g": 2**30, "t": 2**40}


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int


@dataclass(frozen=True)
class Hardware:
    nodes: int
    per_node: int
    device: str
    precision: str
    reason: str
    """Why that device was assumed."""
    gpu: Gpu | None
    tflops: float | None
    """One GPU's peak in this precision, if it is known."""
    mfu: float | None
    """The value of `--mfu`."""
    ram: int | None = None
    """The host memory of a node, if it is known."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node

    @property
    def host_limit(self) -> float:
        """The most host memory that a node's ranks may take."""
        return math.inf if self.ram is None else USABLE * self.ram

    @property
    def limit(self) -> float | None:
        """The most that a rank's tensors may take on its device, if that is known."""
        if self.gpu is not None:
            return USABLE * self.gpu.memory
        if self.device == "cpu" and self.ram is not None:
            return self.host_limit / self.per_node
        return None

    def holds(self, on_device: int, on_node: int) -> bool:
        """Whether there is room for a rank's bytes on its device and a node's in host memory, as far as is known."""
        return (self.limit is None or on_device <= self.limit) and on_node <= self.host_limit


def read_gpu(text: str) -> Gpu:
    """Parses `--gpu`. A GB is 2^30 bytes here, as on a GPU's box."""
    name = text.lower()
    if name in GPUS:
        return Gpu(name, GPUS[name].gib << 30)
    memory = _bytes(name, "g")
    if memory is None:
        raise InputError(f"--gpu cannot be {text!r}. Valid: a size such as 80GB, or {', '.join(GPUS)}.")
    return Gpu(text, memory)


def read_ram(text: str) -> int:
    memory = _bytes(text, "g")
    if memory is None:
        raise InputError(f"--ram cannot be {text!r}. Valid: the host memory of a node, such as 512GB.")
    return memory


def _bytes(text: str, usual_unit: str) -> int | None:
    """A size above 0, or None for any other text."""
    size = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([mgt])(?:i?b)?)?", text.lower(), re.ASCII)
    if size is None:
        return None
    number, unit = size.groups(default=usual_unit)
    return int(float(number) * _UNITS[unit]) or None


def read_mfu(text: str) -> float:
    mfu = _number(text[:-1]) / 100 if text.endswith("%") else _number(text)
    if not 0 < mfu <= 1:
        raise InputError(f"--mfu cannot be {text!r}. Valid: a share of the peak, such as 0.35 or 35%.")
    return mfu


def read_tflops(text: str) -> float:
    tflops = _number(text)
    if not tflops > 0:
        raise InputError(f"--tflops cannot be {text!r}. Valid: one GPU's peak in TFLOP/s, such as 312.")
    return tflops


def _number(text: str) -> float:
    """A plain decimal number, or NaN for any other text."""
    return float(text) if re.fullmatch(r"\d{1,9}\.?|\d{0,9}\.\d{1,9}", text, re.ASCII) else math.nan


def assume(
    config: Config,
    gpu: Gpu | None = None,
    gpus_here: int = 0,
    mfu: float | None = None,
    tflops: float | None = None,
    ram: int | None = None,
) -> Hardware:
    device, reason = _device(config.device, config.slurm.gpus, gpu, gpus_here)
    if device == "cpu" and (mfu or tflops):
        raise InputError(f"--mfu and --tflops are for GPUs, and this plan is for CPUs ({reason}).")
    per_node = _ranks_per_node(config, device, gpus_here)
    precision = _precision(config.precision, device, gpu)
    if tflops is None and precision != "fp32":
        tflops = _known_tflops(config, gpu)
    if ram is None:
        ram = _known_ram(config, device, per_node, gpus_here)
    return Hardware(config.slurm.nodes, per_node, device, precision, reason, gpu, tflops, mfu, ram)


def is_for_here(config: Config) -> bool:
    """Whether nothing says that the job is for other machines."""
    return config.slurm.nodes == 1 and config.slurm.gpus is None


def _known_ram(config: Config, device: str, per_node: int, gpus_here: int) -> int | None:
    """What `slurm.extra` asks for, or else this machine's memory if it has the job's GPUs."""
    for option in config.slurm.options:
        if asked := re.fullmatch(r"(?:--)?mem(?P<for_each>-per-gpu)?[= ](?P<size>.*)", option):
            memory = _bytes(asked["size"], "m")  # SLURM's 0 asks for all, however much that is.
            return memory * per_node if memory and asked["for_each"] else memory
    if device == "cuda" and is_for_here(config) and gpus_here >= per_node:
        return machine.usable_memory()
    return None


def _ranks_per_node(config: Config, device: str, gpus_here: int) -> int:
    nproc = config.launch.nproc
    slurm_gpus = config.slurm.gpus
    if nproc != "auto":
        if device == "cuda" and slurm_gpus and slurm_gpus < nproc:
            raise InputError(f"launch.nproc={nproc}, but slurm.gpus_per_node={slurm_gpus}. Leave launch.nproc out.")
        return nproc
    if device == "cpu":
        return 1
    return slurm_gpus if slurm_gpus else max(gpus_here, 1)


def _precision(asked: str, device: str, gpu: Gpu | None) -> str:
    if gpu is not None and gpu.name in GPUS and not GPUS[gpu.name].has_bf16:
        if asked == "bf16":
            raise InputError(f"precision=bf16: a {gpu.name} has no bf16. Use fp16 or fp32.")
        automatic = "fp16"
    else:
        automatic = "fp32" if device == "cpu" else "bf16"
    return automatic if asked == "auto" else asked


def _known_tflops(config: Config, gpu: Gpu | None) -> float | None:
    """The 16-bit peak of the GPU that `--gpu` names, or else of the type in `slurm.gpus_per_node`."""
    named = peak_tflops(gpu.name) if gpu else None
    if named:
        return named
    return peak_tflops(slurm_type(config))


def slurm_type(config: Config) -> str:
    """The type in `slurm.gpus_per_node`, or an empty text."""
    return str(config.slurm.gpus_per_node).rpartition(":")[0]


def _device(device: str, gpus_per_node: int | None, gpu: Gpu | None, gpus_here: int) -> tuple[str, str]:
    """The type of device to plan for, and why."""
    if device == "cpu" and gpu:
        raise InputError("--gpu asks what fits a GPU, but device=cpu. Add device=cuda, or leave --gpu out.")
    if device != "auto":
        return device, f"device={device}"
    if gpu:
        return "cuda", "--gpu is given"
    if gpus_per_node:
        return "cuda", "slurm.gpus_per_node is set"
    if gpus_per_node is None and gpus_here:
        return "cuda", "this machine has a GPU"
    return "cpu", "no GPU is named or found; device=cuda plans for GPUs"
