"""Jinja's sandbox as `transformers` sets it up, with limits on a template's time and output."""

import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from gacc.recipes.data.formats.rows import MAX_ROW_CHARACTERS

SECONDS = 5.0
SECONDS_PER_TURN = 0.025
"""One rendering may take `SECONDS` of processor time, and this much more for each turn."""
_MAX_POWER_BITS = 1 << 16
_COPIES = 8
"""How often a template may write the same text, as it passes from one macro to the next."""
_STEPS_BETWEEN_CLOCKS = 16
_SIZED_FILTERS = ("center", "indent", "slice", "batch")
_SIZED_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")
"""Their arguments say how large their result is."""


class LimitExceeded(Exception):
    """The limit that a template went past."""


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`. Replies are found without it, since templates differ in what they enclose."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class Sandbox(ImmutableSandboxedEnvironment):
    """Runs one template at a time. Loops and calls watch the clock, and values that could grow are measured."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=self._count_output)
        self.filters.update(tojson=_to_json, gacc_timed=self._timed, gacc_bounded=_bounded)
        for name in _SIZED_FILTERS:
            self.filters[name] = _with_bounded_sizes(self.filters[name])
        self.globals["raise_exception"] = _raise
        self._seconds = SECONDS
        self._deadline = float("inf")
        self._steps = 0
        self._written = 0

    def load(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "gacc_timed", [], [], None, None, lineno=loop.lineno)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = nodes.Filter(
                assignment.node, "gacc_bounded", [], [], None, None, lineno=assignment.lineno
            )
        tree.set_environment(self)
        return self.from_string(tree)

    def run(self, template: jinja2.Template, variables: Mapping[str, Any], turns: int) -> str:
        self._seconds = SECONDS + SECONDS_PER_TURN * turns
        self._deadline = time.thread_time() + self._seconds
        self._written = 0
        return template.render(variables)

    def concat(self, pieces: Iterable[str]) -> str:
        kept = []
        length = 0
        for piece in pieces:
            length += len(piece)
            if length > MAX_ROW_CHARACTERS:
                raise _too_large()
            kept.append(piece)
        return "".join(kept)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (LoopContext, Namespace, str):  # The full test would be most of a rendering's time.
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step()
        for argument in args:
            _bounded(argument)
        if isinstance(getattr(function, "__self__", None), str) and function.__name__ in _SIZED_METHODS:
            _require_small(args)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_POWER_BITS:
                raise LimitExceeded(f"computes a number of more than {_MAX_POWER_BITS:,} bits")
        for repeated, times in (left, right), (right, left):
            is_repetition = isinstance(repeated, str | list | tuple) and isinstance(times, int)
            if is_repetition and len(repeated) * times > MAX_ROW_CHARACTERS:
                raise _too_large()
        return super().call_binop(context, operator, left, right)

    def _timed(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def _step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CLOCKS == 0 and time.thread_time() > self._deadline:
            raise LimitExceeded(f"runs for more than {self._seconds:.0f} seconds")

    def _count_output(self, value: Any) -> Any:
        """Sees all that is written, also what a macro collects before `concat` is given it."""
        if type(value) is str:
            self._written += len(value)
            if self._written > _COPIES * MAX_ROW_CHARACTERS:
                raise _too_large()
        return value


def _bounded(value: Any) -> Any:
    if type(value) in (str, list, tuple) and len(value) > MAX_ROW_CHARACTERS:
        raise _too_large()
    return value


def _with_bounded_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        _require_small([*args[1:], *kwargs.values()])
        return function(*args, **kwargs)

    return bounded


def _require_small(sizes: Iterable[Any]) -> None:
    if any(isinstance(size, int) and size > MAX_ROW_CHARACTERS for size in sizes):
        raise _too_large()


def _too_large() -> LimitExceeded:
    return LimitExceeded(f"writes more than {MAX_ROW_CHARACTERS:,} characters")


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, it keeps the keys' order and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
