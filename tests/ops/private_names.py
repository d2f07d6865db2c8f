"""Finding the private names of torch that a source file uses."""

import ast

import torch
import torch.distributed as dist
from torch import nn


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


OBJECTS = (torch.empty(0), nn.Module(), torch.UntypedStorage(), torch.ops.aten.add.Tensor, dist.ProcessGroup)
ATTRIBUTES = {name for each in OBJECTS for name in dir(each) if is_private(name)}
ATTRIBUTES |= {"_orig_mod", "_local_tensor", "_backward_cls", "_forward_cls"}
ATTRIBUTES -= {"_name", "_indices", "_is_protocol"}  # Other classes have these too.
OF_AUTOGRAD_NODES = ("_saved_", "_raw_saved_")


def private_names(source):
    """Each private name, without its module, and a line that uses it.

    A name is what is imported from or read off a private part of torch, or a private attribute of one of its objects.
    """
    nodes = list(ast.walk(ast.parse(source)))
    imported = _imported_from_torch(nodes)
    own = {node.attr for node in nodes if isinstance(node, ast.Attribute) and _is_set_on_self(node)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    found = {}
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Name) and node not in inner:
            path = _path(node, imported)
            if any(map(is_private, path)):
                found[_name_in(path)] = node.lineno
        name = getattr(node, "attr", None) if isinstance(node, ast.Attribute) else getattr(node, "value", None)
        is_attribute = isinstance(name, str) and (name in ATTRIBUTES or name.startswith(OF_AUTOGRAD_NODES))
        if is_attribute and name not in own:
            found[name] = node.lineno
    return found


def _imported_from_torch(nodes):
    """The dotted path, as a list, that each local name stands for."""
    paths = {"torch": ["torch"]}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "torch":
            paths |= {alias.asname or alias.name: [*node.module.split("."), alias.name] for alias in node.names}
        elif isinstance(node, ast.Import):
            renamed = [alias for alias in node.names if alias.asname and alias.name.split(".")[0] == "torch"]
            paths |= {alias.asname: alias.name.split(".") for alias in renamed}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and node.targets[0].id == "aten":
            paths["aten"] = ["torch", "ops", "aten"]
    return paths


def _is_set_on_self(node):
    return isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"


def _path(node, imported):
    if isinstance(node, ast.Name):
        return imported.get(node.id, [])
    path = _path(node.value, imported) if isinstance(node, ast.Attribute) else []
    return [*path, node.attr] if path else []


def _name_in(path):
    """The last part of a path, without a member of a class or an op's overload, as in `_BatchNorm.forward`."""
    owner, last = path[-2:]
    is_class = owner != "_C" and owner.lstrip("_")[0].isupper()
    return owner if last == "default" or (is_class and not is_private(last)) else last
