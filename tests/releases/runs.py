"""Leaves a half-finished run with a release's code, and compares what that code and this checkout make of it."""

import functools
import json
import math
import shutil

import torch
import transformers
from safetensors.torch import load_file

from tests.releases.cases import SAVED_STEP
from tests.releases.commands import Failed, gacc

TOLERANCE = 1e-5
"""For losses and scores, relative to their size. A later release may add up the same terms in another order."""


def _folder(release, case):
    return release.folder / "runs" / case.name


def _flags(release, case):
    if case.example is None:
        return []
    return ["--config-dir", release.examples / case.example]


def losses(run):
    """Each update's loss, by its step."""
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return {row["step"]: row["loss"] for row in rows if row["kind"] == "train"}


def _start(release, case, run, cache):
    gacc("train", *_flags(release, case), *case.overrides(), f"run.dir={run}", cwd=release.inputs, cache=cache)


def _use_half_run(release, case, out, resume_cache, eval_cache):
    """Evaluates, exports and then resumes a copy of the half-finished run. The results go in the folder `out`."""
    run = shutil.copytree(_folder(release, case) / "half", out / "run")
    flags = _flags(release, case)
    command = functools.partial(gacc, cwd=release.inputs)
    scores = command(
        "eval", *flags, f"run.dir={run}", "launch.nproc=1", "pipeline.stages=1", "--json", cache=eval_cache
    )
    command("export", *flags, run, out / "export", cache=eval_cache)
    if case.has_adapter:
        command("export", *flags, run, out / "adapter", "--adapter", cache=eval_cache)
    command("train", *flags, f"run.dir={run}", cache=resume_cache)
    (out / "scores.json").write_text(scores.splitlines()[-1])


def is_recorded(release, case):
    return (_folder(release, case) / "released/scores.json").exists()


def record(release, case):
    """Leaves the run as one that was killed before its second save, with what the release then makes of it."""
    folder = _folder(release, case)
    shutil.rmtree(folder, ignore_errors=True)
    _start(release, case, folder / "half", release.cache)
    for checkpoint in folder.glob("half/checkpoints/step-*"):
        if checkpoint.name != f"step-{SAVED_STEP}":
            shutil.rmtree(checkpoint)
    _use_half_run(release, case, folder / "released", release.cache, release.cache)


def _largest_difference(what, released, today):
    """Raises unless `today` has each number of `released`."""
    largest = 0.0
    for name, expected in released.items():
        found = today.get(name)
        if found == expected:
            continue
        if found is None or not math.isclose(found, expected, rel_tol=TOLERANCE):
            raise Failed(f"the {what} were {released} and are {today}")
        largest = max(largest, abs(found - expected) / abs(expected))
    return largest


def _weights(export):
    """A model's folder is read through `transformers`, since the names in its files may differ between releases."""
    if not (export / "config.json").exists():
        [file] = export.glob("*.safetensors")
        return load_file(file)
    transformers.logging.disable_progress_bar()
    [class_name] = json.loads((export / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, class_name).from_pretrained(export, output_loading_info=True)
    if any(report.values()):
        raise Failed(f"{export} does not load whole: {report}")
    return model.state_dict()


def _tokenizer(export):
    """What decides the tokens of a text or a conversation, whichever files hold it."""
    if not (export / "tokenizer.json").exists():
        return None
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    return tokenizer.get_vocab(), tokenizer.chat_template, tokenizer("the film was good").input_ids


def _compare_exports(released, today):
    if _tokenizer(today) != _tokenizer(released):
        raise Failed(f"the {today.name} has another tokenizer")
    try:
        torch.testing.assert_close(_weights(today), _weights(released), rtol=TOLERANCE, atol=1e-7)
    except AssertionError as error:
        raise Failed(f"the {today.name} has other weights: {error}") from None


def check(release, case, scratch):
    """Evaluation gets the cache that the release filled, and the resume gets an empty one."""
    released = _folder(release, case) / "released"
    old_cache = scratch / "old-cache"
    if release.cache.exists():
        shutil.copytree(release.cache, old_cache)
    _use_half_run(release, case, scratch, scratch / "new-cache", old_cache)

    expected, found = losses(released / "run"), losses(scratch / "run")
    if found.keys() != expected.keys():
        raise Failed(f"the run's updates were {list(expected)} and are {list(found)}")
    loss_error = _largest_difference("losses", expected, found)
    scores = [json.loads((folder / "scores.json").read_text()) for folder in (released, scratch)]
    score_error = _largest_difference("scores", *scores)
    exports = ["export", "adapter"] if case.has_adapter else ["export"]
    for name in exports:
        _compare_exports(released / name, scratch / name)
    return f"same {' and '.join(exports)}; losses differ by {loss_error:.1g}, scores by {score_error:.1g}"


def check_new_run(release, case, scratch):
    """A new run may draw other first weights and held-out rows than the release did, so only its course is checked."""
    _start(release, case, scratch / "run", scratch / "cache")
    found = losses(scratch / "run")
    expected = losses(_folder(release, case) / "released/run")
    if found.keys() != expected.keys() or not all(map(math.isfinite, found.values())):
        raise Failed(f"the losses are {found}")
    return f"trains for {len(found)} updates"
