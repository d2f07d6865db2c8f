"""Check that imports run one way, recipes -> launcher -> ops, and that Hydra stays at the edge."""

import ast
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

LAYERS = ["ops", "launcher", "recipes"]
HYDRA_USERS = ("gacc.launcher.commands.", "gacc.launcher.config.")
HYDRA = ("hydra", "omegaconf")


def imports(path: Path, package: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{base}.{alias.name}") for alias in node.names)


def objection(module: str, imported: str, needs_hydra: set[str]) -> str | None:
    layer = module.split(".")[1]
    top, second, *_ = [*imported.split("."), ""]
    if top in LAYERS:
        return f"the package is gacc.{top}"
    if top == "gacc" and second in LAYERS and LAYERS.index(second) > LAYERS.index(layer):
        return "imports run recipes -> launcher -> ops"
    is_allowed_in_ops = top in {"torch", "triton", *sys.stdlib_module_names} or (top, second) == (
        "gacc",
        "ops",
    )
    if layer == "ops" and not is_allowed_in_ops:
        return "ops needs only torch, Triton and the standard library"
    brings_hydra = top in HYDRA or {imported, imported.rpartition(".")[0]} & needs_hydra
    if brings_hydra and not module.startswith(HYDRA_USERS):
        return "only commands and config use Hydra"
    return None


def problems(root: Path) -> list[str]:
    found = {}
    for path in sorted(path for layer in LAYERS for path in (root / layer).rglob("*.py")):
        module = ".".join(("gacc", *path.relative_to(root).with_suffix("").parts))
        found[module] = path.relative_to(root), list(imports(path, module.rpartition(".")[0]))
    needs_hydra = {
        module for module, (_, names) in found.items() if any(name.split(".")[0] in HYDRA for _, name in names)
    }
    return [
        f"{path}:{line}: imports {name}, but {reason}"
        for module, (path, names) in found.items()
        for line, name in names
        if (reason := objection(module, name, needs_hydra))
    ]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1] if len(sys.argv) > 1 else "."))) or None)
