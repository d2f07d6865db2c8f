"""Lines of the summary that a run opens with. `gacc plan` prints some of them too."""

from gacc.launcher.assembly.phases import Described, Division, Length
from gacc.launcher.config.schema import Config
from gacc.launcher.strategies import batch_loss
from gacc.launcher.strategies.cuda_graphs import Graphed
from gacc.launcher.strategies.runner import Runner
from gacc.launcher.task import Task


def of_parameters(described: Described) -> dict[str, str]:
    return {"parameters": f"{described.parameters:,} trainable, in {len(described.whole.tensors)} tensors"}


def of_batch(task: Task, division: Division, is_dealt: bool) -> dict[str, str]:
    """`is_dealt` says that the samples are dealt by length, so that micro-batches differ in size."""
    batching = division.batching
    line = _deal(division) if is_dealt else str(batching)
    return {"batch": line, **batch_loss.describe(task, batching.size, batching.micro_batches)}


def _deal(division: Division) -> str:
    settings = division.settings
    limits = []
    if settings.micro_tokens:
        limits.append(f"{settings.micro_tokens:,} tokens")
    if settings.steps == "auto":
        limits.append(f"{settings.micro_batch} samples")
        micro_batches = "micro-batches"
    elif limits:
        micro_batches = f"at least {settings.steps} micro-batches"
    else:
        micro_batches = f"{settings.steps} micro-batches"
    if limits:
        micro_batches += f" of at most {' and '.join(limits)}"
    batching = division.batching
    return f"{batching.size} samples, dealt by tokens to {batching.data_ranks} ranks, in {micro_batches}"


def of_updates(length: Length) -> dict[str, str]:
    if length.epochs is None:
        return {"updates": f"{length.steps:,}"}
    return {"updates": f"{length.steps:,} ({length.epochs:.3g} epochs)"}


def of_runner(runner: Runner) -> dict[str, str]:
    return {"CUDA graphs": "for each shape that repeats"} if isinstance(runner, Graphed) else {}


def of_tracking(config: Config) -> dict[str, str]:
    """The lines on the moving average, the best score and the callbacks."""
    lines = {}
    if config.ema.decay is not None:
        lines["average"] = f"of the weights, with decay {config.ema.decay:g}"
    if config.eval.patience or config.checkpoint.keep_best:
        direction = "lowest" if config.eval.mode == "min" else "highest"
        lines["best"] = f"the {direction} {config.eval.metric}"
        if config.eval.patience:
            lines["best"] += f"; the run ends after {config.eval.patience} evaluation(s) with no new one"
    if config.callbacks:
        lines["callbacks"] = ", ".join(config.callbacks)
    return lines
