"""The state of users' callbacks and streams, as a manifest holds it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from gacc.launcher.checkpoint import objects
from gacc.launcher.data.stream import Bookmark, Ended, Stream
from gacc.launcher.errors import InputError
from gacc.launcher.task import has_method

log = logging.getLogger(__name__)


def _stored(state: Callable[[], Any], owner: str) -> str | None:
    """A state as text. One that cannot be stored is left out, which is better than saving nothing."""
    try:
        return objects.to_text(state())
    except Exception as error:
        why = error if isinstance(error, objects.Unstorable) else f"raised {error!r}"
        log.warning("The checkpoint goes without the state_dict() of %s, which %s.", owner, why)
        return None


def of_callbacks(callbacks: Mapping[str, Any]) -> dict[str, str | None]:
    stateful = {name: each for name, each in callbacks.items() if has_method(each, "state_dict")}
    return {name: _stored(each.state_dict, f"callbacks.{name}") for name, each in stateful.items()}


def load_callbacks(callbacks: Mapping[str, Any], saved: Mapping[str, str | None]) -> None:
    for name, callback in callbacks.items():
        if has_method(callback, "load_state_dict") and (state := saved.get(name)):
            callback.load_state_dict(objects.from_text(state))
        elif has_method(callback, "load_state_dict") and name in saved:
            raise InputError(
                f"The state of callbacks.{name} could not be stored in the checkpoint, so the run cannot go on as it "
                "would have. To go on with that callback started anew, give it another name."
            )
        elif has_method(callback, "load_state_dict"):
            log.warning("The checkpoint has no state for callbacks.%s, which starts anew.", name)


def of_stream(stream: Stream, position: int) -> dict[str, Any]:
    state, digest = stream.bookmark(position)
    return {"origin": stream.origin, "state": _stored(lambda: state, "the stream"), "next": digest}


def place_stream(stream: Stream, saved: Mapping[str, Any] | None, position: int, allow_new_data: bool) -> None:
    """Puts a stream where `saved` left it. With nothing saved it is a new one, and starts at its first sample."""
    stream.origin = position if saved is None else saved["origin"]
    if saved is None:
        return
    try:
        is_same = stream.go_to(position, Bookmark(saved["state"] and objects.from_text(saved["state"]), saved["next"]))
    except Ended as error:
        raise InputError(f"{error} The run has read {position - stream.origin:,} of it. Restore the rest.") from None
    if not is_same and not allow_new_data:
        raise InputError(
            f"The stream is not the one that the run has read: after {position - stream.origin:,} samples, another "
            "comes next. Make it repeat itself, by seeding its shuffle, or go on with checkpoint.allow_new_data=true."
        )
