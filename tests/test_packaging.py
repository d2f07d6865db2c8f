"""What pyproject.toml declares. `make test-install` installs it."""

import ast
import re
import sys

from tests.installs import EXTRAS, PROJECT, REPO, lowest, name_of

SOURCES = ("launcher", "conf", "ops", "recipes")
OPTIONAL = PROJECT["optional-dependencies"]
PACKAGES = {"hydra": "hydra-core", "yaml": "pyyaml", "huggingface_hub": "huggingface-hub", "pydantic_core": "pydantic"}
"""The package that brings a module, where their names differ."""


def imported(nodes):
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    tops = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"gacc"}
    return {PACKAGES.get(top, top) for top in tops}


def test_the_source_imports_only_what_is_declared_and_extras_only_when_used():
    required = {name_of(requirement) for requirement in PROJECT["dependencies"]}
    optional = {name_of(requirement) for extra in EXTRAS for requirement in OPTIONAL[extra]}
    for path in (path for name in SOURCES for path in (REPO / name).rglob("*.py")):
        tree = ast.parse(path.read_bytes())
        assert imported(tree.body) <= required, path
        assert imported(list(ast.walk(tree))) <= required | optional, path


def test_every_requirement_has_a_lower_bound_and_a_cap():
    assert set(OPTIONAL) == {*EXTRAS, "dev", "bench"}
    for requirement in PROJECT["dependencies"] + [each for extra in OPTIONAL.values() for each in extra]:
        assert name_of(requirement) == "gacc" or re.fullmatch(r"[\w.-]+>=[\d.]+,<[\d.]+(; .+)?", requirement)


def test_the_lowest_end_pins_each_lower_bound_and_keeps_its_marker():
    assert lowest(["a>=1.2,<2", "b.c>=3,<4; python_version < '3.14'"]) == ["a==1.2", "b.c==3; python_version < '3.14'"]
