"""Compiles every kernel for one GPU target, with no GPU, and prints what came out as JSON.

It runs in a process of its own, since the tests' own process has Triton's interpreter switched on.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gacc.ops.kernels import add_norm, cross_entropy, passes, update

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TABLES = {
    "pieces": "*i64",
    "owners": "*i32",
    "sums": "*fp32",
    "rules": "*fp32",
    "ratios": "*fp32",
    "totals": "*fp64",
}


def variants():
    """Kernel, argument types (fp32 where none is given), constants, warps, and whether it streams memory."""
    for grad, weight in ((tl.float32, tl.float32), (tl.float32, tl.bfloat16), (tl.float16, tl.float16)):
        common = {"GRAD": grad, "BLOCK": passes.BLOCK}
        yield update.norm_kernel, TABLES, common, passes.NORM_WARPS, True
        common = common | {"WEIGHT": weight}
        yield update.sgd_kernel, TABLES, common | {"MOMENTUM": weight != tl.float32}, passes.WARPS, True
        for moments, apply in itertools.islice(itertools.product((True, False), repeat=2), 3):
            flags = {"MOMENTS": moments, "APPLY": apply, "MASTER_NORM": apply or weight != tl.float16}
            yield update.adam_kernel, TABLES, common | flags, passes.WARPS, True
    constants = {"CHUNK": passes.BLOCK, "BLOCK": passes.TOTAL_BLOCK}
    yield update.total_kernel, TABLES | {"tensors": "i32"}, constants, 4, False
    for kind, width in (("*fp32", 768), ("*bf16", 1024), ("*fp16", 1600), ("*bf16", 8192)):
        tile = add_norm.tiling(width)
        warps = tile.pop("num_warps")
        types = dict.fromkeys(("branch", "residual", "total", "out", "grad_out", "grad_total", "grad", "logits"), kind)
        types |= dict.fromkeys(("weight", "bias", "stats", "partials", "log_sums", "losses", "scale"), "*fp32")
        types |= {"count": "i32", "labels": "*i64"}
        yield add_norm.add_norm_forward_kernel, types, tile, warps, True
        yield (
            add_norm.add_norm_backward_kernel,
            types,
            tile | ({"grad_total": None} if width == 1024 else {}),
            warps,
            True,
        )
        row = {"CLASSES": 30522, "STRIDE": 30528, "BLOCK": cross_entropy.BLOCK}
        yield cross_entropy.cross_entropy_forward_kernel, types, row, cross_entropy.WARPS, True
        yield cross_entropy.cross_entropy_backward_kernel, types, row, cross_entropy.WARPS, True


def resources(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}


def build(target, kernel, types, constants, warps, streams):
    signature = {name: "constexpr" if name in constants else types.get(name, "fp32") for name in kernel.arg_names}
    # What Triton's launcher would find out: that pointers and widths are multiples of 16.
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    source = ASTSource(kernel, signature, constants, aligned)
    asm = triton.compile(source, target=target, options={"num_warps": warps}).asm
    found = {"kernel": kernel.__name__, "constants": str(constants), "streams": streams}
    if target.backend != "cuda":
        return found | {"bytes": len(asm["hsaco"])}
    wide = re.findall(r"ld\.global[\w.:]*\.(?:v4\.[bf]32|v2\.b64|v8\.b32|v4\.b64)", asm["ptx"])
    return found | resources(asm["cubin"]) | {"bytes": len(asm["cubin"]), "wide_loads": len(wide)}


if __name__ == "__main__":
    print(json.dumps([build(TARGETS[sys.argv[1]], *variant) for variant in variants()]))
