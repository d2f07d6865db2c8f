"""Finding out, before backward, which parameters it will reach."""

from typing import Any

from torch import Tensor


def leaves(output: Tensor) -> tuple[set[int], bool]:
    """The `id` of each leaf under `output`, and whether there may be more.

    Reentrant checkpointing builds its part of the graph only during backward, so it hides leaves.
    """
    found, hidden = set(), False
    stack: list[Any] = [output.grad_fn] if output.grad_fn else []
    seen = set(stack)
    while stack:
        node = stack.pop()
        if hasattr(node, "variable"):
            found.add(id(node.variable))
        elif "Checkpoint" in type(node).__name__:
            hidden = True
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                stack.append(following)
    return found, hidden
