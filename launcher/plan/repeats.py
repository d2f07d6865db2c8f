"""Tracing a deep model quickly: of many alike blocks only a few run, and the others get copies of their events.

A block that is passed over returns its input. That is done only where each block takes the output of the one before,
and it stands only if two alike blocks that did run left the same events. Otherwise the whole model is traced.
"""

import contextlib
import functools
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gacc.launcher.plan.events import Event, Trace
from gacc.ops.torch_private import own_buffers, own_parameters, tree_leaves, tree_map_only

T = TypeVar("T")

_EXAMPLES = 2
"""The blocks of one kind that run before any is passed over."""
_LAST = 2
"""The last blocks always run, since backward starts there."""
_NUMBERING = re.compile(r"idx|index|layer_(id|num)")
"""The usual names of a block's own number, in which alike blocks differ."""
_NOTHING = Event("enter")
"""An event with no bytes."""


def _outward(value: object) -> object:
    """What of an argument or an attribute could decide a block's memory."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, float):  # A rate or a scale may grow with the depth.
        return value > 0
    return value if isinstance(value, int | str) else type(value)


def _structure(block: nn.Module) -> object:
    parts = []
    for name, module in block.named_modules():
        attributes = {**vars(module), **own_parameters(module), **own_buffers(module)}
        shown = tuple((key, _outward(value)) for key, value in attributes.items() if not _NUMBERING.search(key))
        parts.append((name, type(module), shown))
    return tuple(parts)


@dataclass
class _Sweep:
    """One pass over the blocks."""

    last: Sequence[nn.Module]
    calls: Counter[nn.Module] = field(default_factory=Counter)
    examples: dict[object, list[nn.Module]] = field(default_factory=lambda: defaultdict(list))
    """By kind of call, the blocks that ran."""
    outputs: dict[nn.Module, list[object]] = field(default_factory=dict)
    """What each block returned, or would have."""
    passed_over: dict[nn.Module, list[nn.Module]] = field(default_factory=dict)
    """Each with its examples."""
    kinds: list[int] = field(default_factory=list)
    """Those of the blocks so far."""
    previous_output: Any = None
    """With weak references in place of its tensors, which must live no longer than they would."""


class Repeats:
    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Call it last, once the blocks have the `forward` that they are to be traced with."""
        self._blocks = blocks
        self._sweep: _Sweep | None = None
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        kinds: dict[object, int] = {}
        self._kinds = {}
        for block in blocks:
            has_tied_weights = any(uses[parameter] > 1 for parameter in block.parameters())
            structure = block if has_tied_weights else _structure(block)
            self._kinds[block] = kinds.setdefault(structure, len(kinds))
            block.forward = functools.partial(self._call, block, block.forward)

    def trace(self, run: Callable[[], tuple[Trace, T]], part: nn.Module) -> tuple[Trace, T]:
        """What `run` returns, which traces that part of the model. It is called again if the short cut fails."""
        modules = set(part.modules())
        sweep = _Sweep([block for block in self._blocks if block in modules][-_LAST:])
        self._sweep = sweep
        try:
            trace, result = run()
            with contextlib.suppress(_Unlike):
                return self._filled(trace, sweep), result
        except Exception:
            if not sweep.passed_over:  # Otherwise the model may have missed something that a block leaves behind.
                raise
        finally:
            self._sweep = None
        return run()

    def _call(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        sweep = self._sweep
        if sweep is None:
            return forward(*args, **kwargs)
        sweep.calls[block] += 1
        arguments = tree_leaves((args, kwargs))
        output = tree_map_only(weakref.ref, lambda reference: reference(), sweep.previous_output)
        kind = self._kinds[block]
        # The first of a kind is no example: its backward frees what they all share, such as a mask.
        is_usual = kind in sweep.kinds and _is_chained(sweep.previous_output, arguments) and torch.is_grad_enabled()
        examples = sweep.examples[sweep.kinds[-1], kind, *map(_outward, arguments)] if is_usual else []

        is_known = len(examples) >= _EXAMPLES and sweep.outputs[examples[-1]] == _described(output)
        if is_known and block not in sweep.last:
            sweep.passed_over[block] = examples[-_EXAMPLES:]
        else:
            output = forward(*args, **kwargs)
            examples.append(block)
        sweep.kinds.append(kind)
        sweep.previous_output = tree_map_only(Tensor, weakref.ref, output)
        sweep.outputs[block] = _described(output)
        return output

    def _filled(self, trace: Trace, sweep: _Sweep) -> Trace:
        """The trace that running every block would have given."""
        if not sweep.passed_over:
            return trace
        if max(sweep.calls.values()) > 1:  # A block is shared, or the model's own checkpoint has run it again.
            raise _Unlike
        spans = _Spans(trace.events, self._names)
        copies: dict[int, tuple[int, list[Event]]] = {}
        reached = None if trace.reached is None else set(trace.reached)
        for block, examples in sweep.passed_over.items():
            copies |= spans.copies(block, examples)
            if reached is not None:
                twins = spans.twins(examples[-1], block)
                reached.update(twin for name, twin in twins.items() if name in reached)
        events = _spliced(trace.events, copies)
        kept = next(event.live for event in events if event.kind == "backward_start")
        parked = max(event.parked for event in events)
        return replace(trace, events=events, reached=reached, kept=kept, parked=parked)


def _described(output: object) -> list[object]:
    return [type(output), *map(_outward, tree_leaves(output))]


def _is_chained(previous_output: object, arguments: Sequence[object]) -> bool:
    """Whether a block is given all that the one before it returned."""
    given = {id(argument) for argument in arguments if isinstance(argument, Tensor)}
    returned = [leaf for leaf in tree_leaves(previous_output) if leaf is not None]
    return bool(returned) and all(isinstance(leaf, weakref.ref) and id(leaf()) in given for leaf in returned)


class _Unlike(Exception):
    """The events of the blocks that ran do not tell those of the others."""


def _shifted(event: Event, start: Event, new_start: Event) -> Event:
    """An event whose bytes count from those of `new_start`, where they did from those of `start`."""
    live = new_start.live - start.live
    parked = event.parked + new_start.parked - start.parked
    sent = event.sent + new_start.sent - start.sent
    return event._replace(peak=event.peak + live, live=event.live + live, parked=parked, sent=sent)


class _Spans:
    """Each block's events: in forward up to the next block's start, and in backward."""

    def __init__(self, events: Sequence[Event], names: dict[nn.Parameter, str]) -> None:
        self._events = events
        self._names = names
        self._places = {(event.kind, event.subject): index for index, event in enumerate(events)}

    def twins(self, block: nn.Module, other: nn.Module) -> dict[str, str]:
        """From the name of each parameter of `block` to that of its like in `other`."""
        pairs = zip(block.parameters(), other.parameters(), strict=True)
        return {self._names[ours]: self._names[theirs] for ours, theirs in pairs}

    def _bounds(self, block: nn.Module) -> list[tuple[int, int]]:
        """For forward and for backward, the event before the block's own, and the last of those."""
        enter = self._places["enter", block]
        leave = self._places["leave", block]
        if leave != enter + 1 or self._events[leave + 1].kind != "enter":
            raise _Unlike
        return [(enter, leave + 1), (self._places["rewind", leave], self._places["rewind", enter])]

    def _profile(self, example: nn.Module, block: nn.Module) -> list[list[Event]]:
        """The events of `example` as if they were those of `block`, with bytes that count from its start."""
        twins = self.twins(example, block)
        profile = []
        for (start, end), (own_start, own_end) in zip(self._bounds(example), self._bounds(block), strict=True):
            before = self._events[start]
            own_subjects = {event.kind: event.subject for event in self._events[own_start + 1 : own_end + 1]}
            events = []
            for event in self._events[start + 1 : end + 1]:
                subject = twins.get(event.subject) if isinstance(event.subject, str) else own_subjects.get(event.kind)
                if subject is None:
                    raise _Unlike
                events.append(_shifted(event._replace(subject=subject), before, _NOTHING))
            profile.append(events)
        return profile

    def copies(self, block: nn.Module, examples: Sequence[nn.Module]) -> dict[int, tuple[int, list[Event]]]:
        """By the event that they follow: the last event that they replace, and the events of `block`."""
        profile, *others = (self._profile(example, block) for example in examples)
        if any(other != profile for other in others):
            raise _Unlike
        return {start: (end, events) for (start, end), events in zip(self._bounds(block), profile, strict=True)}


def _spliced(events: Sequence[Event], copies: dict[int, tuple[int, list[Event]]]) -> list[Event]:
    """Puts the copies in, and adds what they keep to all later events. Forward's events keep their indices."""
    spliced = [events[0]]
    index = 0
    while index < len(events) - 1:
        before = spliced[-1]
        if index in copies:
            index, relative = copies[index]
            spliced += [_shifted(event, _NOTHING, before) for event in relative]
        else:
            traced = events[index]
            index += 1
            spliced.append(_shifted(events[index], traced, before))
    return spliced
