"""The cost of any Triton launch, from its tensor arguments and its source."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.work.costs import size
from benchmarks.work.counter import Counter
from benchmarks.work.ledger import Work
from gacc.ops.kernels.update import LENGTH


@functools.cache
def in_place(function: Callable[..., Any]) -> set[str]:
    """The arguments that a kernel's own body both loads from and stores to."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    bases = {name: {name} for name in inspect.signature(function).parameters}

    def base(node: ast.expr) -> set[str]:
        """The arguments to which an address adds its offsets."""
        return base(node.left) if isinstance(node, ast.BinOp) else bases.get(getattr(node, "id", ""), set())

    for node in sorted((node for node in nodes if isinstance(node, ast.Assign)), key=lambda node: node.lineno):
        target, value = node.targets[0], node.value
        for name, each in zip(getattr(target, "elts", [target]), getattr(value, "elts", [value]), strict=False):
            if isinstance(name, ast.Name):
                bases[name.id] = bases.get(name.id, set()) | base(each)

    def through(call: str) -> set[str]:
        calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == call)
        return {name for node in calls for name in base(node.args[0])}

    if "tl.dot(" in inspect.getsource(function):
        raise NotImplementedError(f"{function.__name__} has a matrix product, whose FLOPs would go uncounted")
    return through("tl.load") & through("tl.store")


def _bytes_by_address(given: Mapping[str, Any]) -> int:
    """The bytes for each element of an optimizer's pass, which finds its tensors in a table of addresses."""
    grad = given["GRAD"].primitive_bitwidth // 8
    if "WEIGHT" not in given:
        return grad
    weights = 4 + (0 if given["WEIGHT"].is_fp32() else 2)
    if "MOMENTUM" in given:
        return grad + 4 + 8 * given["MOMENTUM"] + weights
    return 12 + (grad + 8) * given["MOMENTS"] + weights * given["APPLY"]


def launch(counter: Counter, kernel: Any, *args: Any, **kwargs: Any) -> None:
    """Counts a launch in place of making it. Each tensor moves once, or twice if it is changed in place."""
    function = kernel
    while hasattr(function, "fn"):
        function = function.fn
    given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    moved = size(*given.values()) + size(*(given.get(name) for name in in_place(function)))
    if "pieces" in given and "GRAD" in given:
        moved += _bytes_by_address(given) * int(counter.value(given["pieces"])[:, LENGTH.value].sum())
    counter.ledger.add(function.__name__, Work(bytes=moved, launches=1))
