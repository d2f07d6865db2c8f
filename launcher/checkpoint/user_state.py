"""The state of users' callbacks, strategies and streams, as a manifest holds it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from gacc.launcher.checkpoint import objects
from gacc.launcher.data.stream import Bookmark, Ended, Stream
from gacc.launcher.errors import InputError
from gacc.launcher.task.abilities import supports

log = logging.getLogger(__name__)


class SavesState(Protocol):
    def state_dict(self) -> Any: ...


class LoadsState(Protocol):
    def load_state_dict(self, state: Any) -> None: ...


def _stored(state: Callable[[], Any], owner: str) -> str | None:
    """A state as text. One that cannot be stored is left out, which is better than saving nothing."""
    try:
        return objects.to_text(state())
    except Exception as error:
        why = error if isinstance(error, objects.Unstorable) else f"raised {error!r}"
        log.warning("The checkpoint goes without the state_dict() of %s, which %s.", owner, why)
        return None


def of_callbacks(callbacks: Mapping[str, Any]) -> dict[str, str | None]:
    stateful = {name: each for name, each in callbacks.items() if supports(each, SavesState)}
    return {name: _stored(each.state_dict, f"callbacks.{name}") for name, each in stateful.items()}


def load_callbacks(callbacks: Mapping[str, object], saved: Mapping[str, str | None]) -> None:
    for name, callback in callbacks.items():
        if not supports(callback, LoadsState):
            continue
        if name not in saved:
            log.warning("The checkpoint has no state for callbacks.%s, which starts anew.", name)
        elif state := saved[name]:
            callback.load_state_dict(objects.from_text(state))
        else:
            raise InputError(
                f"The state of callbacks.{name} could not be stored in the checkpoint, so the run cannot go on as it "
                "would have. To go on with that callback started anew, give it another name."
            )


def of_stream(stream: Stream, position: int) -> dict[str, Any]:
    state, digest = stream.bookmark(position)
    return {"origin": stream.origin, "state": _stored(lambda: state, "the stream"), "next": digest}


def place_stream(stream: Stream, saved: Mapping[str, Any] | None, position: int, allow_new_data: bool) -> None:
    """Puts a stream where `saved` left it. With nothing saved it is a new one, and starts at its first sample."""
    if saved is None:
        stream.origin = position
        return
    stream.origin = saved["origin"]
    state = objects.from_text(saved["state"]) if saved["state"] else None
    try:
        is_same = stream.go_to(position, Bookmark(state, saved["next"]))
    except Ended as error:
        raise InputError(f"{error} The run has read {position - stream.origin:,} of it. Restore the rest.") from None
    if not is_same and not allow_new_data:
        raise InputError(
            f"The stream is not the one that the run has read: after {position - stream.origin:,} samples, another "
            "comes next. Make it repeat itself, by seeding its shuffle, or go on with checkpoint.allow_new_data=true."
        )
