"""The GPUs that gacc knows: for `gacc plan`, and for the MFU that a run reports."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class GpuModel:
    gib: int
    tflops: int
    """The maker's figure for dense 16-bit products with fp32 sums."""
    pattern: str
    """Finds it in the name that the driver or SLURM gives."""
    has_bf16: bool = True


GPUS = {
    "t4": GpuModel(15, 65, "T4", has_bf16=False),
    "v100-16": GpuModel(16, 125, "V100", has_bf16=False),
    "v100-32": GpuModel(32, 125, "V100", has_bf16=False),
    "a10": GpuModel(22, 125, "A10"),
    "l4": GpuModel(22, 121, "L4"),
    "rtx3090": GpuModel(24, 71, "RTX ?3090$"),
    "rtx4090": GpuModel(24, 165, "RTX ?4090$"),
    "l40s": GpuModel(45, 362, "L40S"),
    "a100-40": GpuModel(40, 312, "A100"),
    "a100-80": GpuModel(80, 312, "A100"),
    "h100-pcie": GpuModel(80, 756, "H100 PCIe"),
    "h100-nvl": GpuModel(93, 835, "H100 NVL"),
    "h100": GpuModel(80, 989, "H100"),
    "h200-nvl": GpuModel(140, 835, "H200 NVL"),
    "h200": GpuModel(140, 989, "H200"),
    "gh200": GpuModel(95, 989, "GH200"),
    "b200": GpuModel(179, 2250, "B200"),
    "gb200": GpuModel(185, 2500, "GB200"),
    "mi300x": GpuModel(192, 1307, "MI300X"),
}


def peak_tflops(name: str) -> int | None:
    """The peak of the first GPU in the table that `name` holds."""
    words = re.sub("[-_]", " ", name)
    if re.search(r"\bMIG\b|\dg\.\d+gb", words, re.I):  # A slice bears the whole GPU's name, and has no published peak.
        return None
    for gpu in GPUS.values():
        if re.search(rf"\b{gpu.pattern}\b", words, re.I):
            return gpu.tflops
    return None
