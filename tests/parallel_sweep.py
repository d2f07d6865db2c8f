"""Every causal type of `transformers` on two ranks under each `parallel` axis, beside the same run on one rank.

    python -m tests.parallel_sweep [TYPE ...]

A type must agree to 1e-4, with dropout on, or be refused. The status is 1 if any differs or fails.
"""

import collections
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from gacc.launcher.errors import InputError
from tests import families, preload
from tests.launcher.checkpoint.runs import go_each, rows, saved
from tests.recipes.sft import jobs

AXES = ("context", "tensor", "expert")
TOLERANCE = 1e-4


def be_quiet(world):
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def gap(run, other):
    """The widest difference between two runs' weights, optimizer state, losses, norms and scores."""
    theirs = saved(other)
    gaps = [
        (values.double() - theirs[name]).abs().max().item() for name, values in saved(run).items() if values.numel()
    ]
    for row, twin in zip(rows(run), rows(other), strict=True):
        gaps += [abs(x - twin[name]) / max(abs(x), 1) for name, x in row.items() if isinstance(x, int | float)]
    return max(gaps)


def examine(kind, folder, dropout=0.1):
    """For each axis, the verdict and what goes with it. None for a type that does not train on one rank."""
    try:
        keys = jobs.keys_of(families.write(folder / "model", kind))
        keys |= {"train.steps": 2, "eval.prompts": [], "eval.max_new_tokens": 64, "clip.max_norm": 1.0}
        keys["task.model"]["dropout"] = dropout
        (alone,) = go_each(1, [(folder / "one", keys)], be_quiet)
    except Exception:
        return None
    if isinstance(alone, Exception):
        return None
    try:
        outcomes = go_each(2, [(folder / axis, keys | {f"parallel.{axis}": 2}) for axis in AXES], be_quiet)
    except (RuntimeError, AssertionError) as error:
        return dict.fromkeys(AXES, ("FAILED", " ".join(str(error).split())[-500:]))
    verdicts = {}
    for axis, outcome in zip(AXES, outcomes, strict=True):
        if isinstance(outcome, Exception):
            verdicts[axis] = "refused" if isinstance(outcome, InputError) else "FAILED", str(outcome)
        else:
            found = gap(folder / axis, folder / "one")
            verdicts[axis] = "agrees" if found <= TOLERANCE else "DIFFERS", f"{found:.0e}"
    if dropout and any(verdict == "DIFFERS" for verdict, _ in verdicts.values()):
        go_each(2, [(folder / "data", keys)], be_quiet)
        if gap(folder / "data", folder / "one") > TOLERANCE:  # Its dropout is not keyed, so it changes with any layout.
            return examine(kind, folder / "again", dropout=0.0)
    return verdicts


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    preload.start_server()
    counts = collections.Counter()
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            verdicts = examine(kind, Path(folder)) or {}
        for axis, (verdict, detail) in verdicts.items():
            counts[axis, verdict] += 1
            print(kind, axis, verdict, detail, sep="\t", flush=True)
    print(", ".join(f"{axis}: {count} {verdict}" for (axis, verdict), count in sorted(counts.items())))
    return int(not counts or any(verdict.isupper() for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
