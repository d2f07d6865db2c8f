"""Importing this stops Triton's interpreter from repeating its own set-up, which takes most of its time.

It searches and patches `triton.language` at a launch, and again at every call of one `triton.jit` function by another.
What it patches depends only on the function's module and lasts until the launch ends, so once for each is enough.
"""

from triton.runtime import interpreter

_launch, _patch = interpreter.GridExecutor.__call__, interpreter._patch_lang
_patched = set()


def _launch_afresh(*arguments, **keywords):
    _patched.clear()
    return _launch(*arguments, **keywords)


def _patch_once(function):
    if function.__module__ in _patched:
        return None  # Only a launch uses the result, and its call is the first.
    _patched.add(function.__module__)
    return _patch(function)


interpreter.GridExecutor.__call__, interpreter._patch_lang = _launch_afresh, _patch_once
