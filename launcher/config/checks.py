"""Rules that involve more than one key."""

import logging
import re
from collections.abc import Set

from gacc.launcher.config.schema import (
    MAX_MICRO_BATCHES,
    MAX_SAMPLES,
    TASK_SETTINGS,
    Accumulation,
    Auto,
    AutoScaler,
    Config,
    Constant,
    DynamicScaler,
    Eval,
    Linear,
    Log,
    Lora,
    Pipeline,
    Scaler,
    Schedule,
    Slurm,
    Wsd,
)
from gacc.launcher.errors import InputError
from gacc.launcher.io.text import divisors, set_to_divisor

log = logging.getLogger(__name__)

_HIGHER_IS_BETTER = r"(^|_)(accuracy|acc|auc|f1|matthews|pearson|spearman|exact_match|reward_margin|reward_chosen)$"
_LOWER_IS_BETTER = r"(^|_)(loss|perplexity|mae|mse|rmse|reward_rejected)$"


def check(config: Config) -> None:
    """Checks the rules that hold on any number of ranks."""
    if config.train.steps is not None and config.train.epochs is not None:
        raise InputError("train.steps and train.epochs are both set. Keep one, and set the other to null.")
    TASK_SETTINGS.check(config)
    _check_scaler(config.scaler)
    _check_schedule(config)
    _check_clip(config)
    _check_lora(config.lora, has_teacher="teacher" in (config.task.model_extra or {}))
    _check_eval(config.eval)
    _check_log(config.log)
    if config.pipeline.stages > 1:
        _check_pipeline(config)
    if config.parallel.in_use:
        _check_parallel(config)
    if config.cuda_graphs:
        _check_cuda_graphs(config)
    _check_slurm(config.slurm)
    _check_batch(config.batch.size, config.accumulation, ranks=None)


def _check_scaler(scaler: Scaler) -> None:
    if isinstance(scaler, DynamicScaler) and not scaler.min_scale <= scaler.scale <= scaler.max_scale:
        raise InputError(
            f"scaler.scale={scaler.scale:g} must lie between scaler.min_scale={scaler.min_scale:g} and "
            f"scaler.max_scale={scaler.max_scale:g}. Change the scale or the limit."
        )


def _check_schedule(config: Config) -> None:
    schedule = config.schedule
    if isinstance(schedule, Linear) and schedule.min_lr > config.optimizer.lr:
        raise InputError(
            f"schedule.min_lr={schedule.min_lr:g} is above optimizer.lr={config.optimizer.lr:g}, the peak. "
            "Lower the first or raise the second."
        )
    is_set = "warmup_steps" not in schedule.inherited
    if isinstance(schedule, Constant) and schedule.warmup_ratio is not None and schedule.warmup_steps and is_set:
        raise InputError(
            "schedule.warmup_steps and schedule.warmup_ratio are both set. Set the first to 0, or the second to null."
        )
    if config.train.steps is None:
        return
    if "warmup_steps" in schedule.inherited:  # A shipped recipe's warm-up is shortened later, to fit.
        schedule = schedule.model_copy(update={"warmup_steps": 0})
    check_decay(schedule, config.train.steps)


def _check_eval(settings: Eval) -> None:
    if settings.every and settings.per_epoch:
        raise InputError("eval.every and eval.per_epoch are both set. Keep one, and set the other to null.")
    if settings.patience and not (settings.every or settings.per_epoch):
        raise InputError(
            "eval.patience counts evaluations, and without eval.every or eval.per_epoch the only one is the last. "
            "Set one of those."
        )


def _check_log(settings: Log) -> None:
    if settings.name and not (settings.wandb or settings.tensorboard):
        raise InputError(
            "log.name names the run in a tracker, and none is on. Set log.wandb=PROJECT or log.tensorboard=true, "
            "or log.name=null. run.dir names the run's folder."
        )


def _check_clip(config: Config) -> None:
    if config.clip.after_reduce:
        return
    if config.clip.max_norm is None:
        raise InputError(
            "clip.after_reduce=false has no limit to clip to. Set clip.max_norm, or clip.after_reduce=true."
        )
    if config.sharding.stage > 1:
        raise InputError(
            f"clip.after_reduce=false needs a rank's whole gradient, which sharding.stage="
            f"{config.sharding.stage} never holds. Use stage 0 or 1, or clip.after_reduce=true."
        )


def _check_lora(lora: Lora, has_teacher: bool) -> None:
    """A teacher may be quantised beside a student that trains whole."""
    set_keys = [name for name, value in lora if value and not (has_teacher and name == "quantize")]
    if lora.rank is None and set_keys:
        raise InputError(f"lora.{set_keys[0]} is set, and LoRA is off. Turn it on with a rank, as in lora.rank=16.")


def _check_slurm(slurm: Slurm) -> None:
    warning_seconds(slurm)  # It refuses a bad slurm.time or slurm.signal_s.
    if slurm.gres_gpus not in (None, slurm.gpus):
        raise InputError(
            f"slurm.gpus_per_node={slurm.gpus_per_node}, but the gres in slurm.extra asks for {slurm.gres_gpus}. "
            "Give only one of the two."
        )


def check_decay(schedule: Schedule, steps: int) -> None:
    """Refuses a decay that a run of `steps` updates has no room for."""
    if isinstance(schedule, Wsd) and schedule.decay_steps and schedule.warmup_steps + schedule.decay_steps > steps:
        warmup = f", of which schedule.warmup_steps takes {schedule.warmup_steps}" if schedule.warmup_steps else ""
        raise InputError(
            f"schedule.decay_steps={schedule.decay_steps} does not fit in the run's {steps} updates{warmup}. "
            "Shorten the decay, or raise train.steps."
        )


def longest_warmup(schedule: Schedule, steps: int) -> int:
    """The longest warm-up that ends within a run of `steps` updates, and leaves room for the schedule's decay."""
    if isinstance(schedule, Wsd):
        return steps - schedule.decay_length(steps)
    return steps - 1 if isinstance(schedule, Linear) else steps


def check_warmup(schedule: Schedule, steps: int) -> None:
    """Refuses a warm-up that a run of `steps` updates has no room for."""
    most = longest_warmup(schedule, steps)
    if isinstance(schedule, Constant) and schedule.warmup_steps > most:
        outcome = "never reach its peak" if schedule.warmup_steps > steps else "have no room to decay"
        raise InputError(
            f"schedule.warmup_steps={schedule.warmup_steps} does not fit in the run's {steps} updates: the rate would "
            f"{outcome}. Set it to {most} or fewer, or make the run longer."
        )


def _check_batch(size: int | Auto, accumulation: Accumulation, ranks: int | None) -> None:
    steps = accumulation.steps
    micro_batch = accumulation.samples
    if size == "auto":
        samples = micro_batch * (ranks or 1)
        if steps != "auto":
            samples *= steps
        if samples > MAX_SAMPLES:
            raise InputError(
                f"batch.size=auto comes to {samples:,} samples, and the limit is {MAX_SAMPLES:,}. "
                "Lower accumulation.micro_batch or accumulation.steps."
            )
    elif ranks and steps == "auto" and size > MAX_MICRO_BATCHES * micro_batch * ranks:
        raise InputError(
            f"batch.size={size} takes more than {MAX_MICRO_BATCHES:,} micro-batches on each rank. "
            "Lower it, or raise accumulation.micro_batch."
        )


def _check_pipeline(config: Config) -> None:
    stages = f"pipeline.stages={config.pipeline.stages}"
    if not config.clip.after_reduce:
        raise InputError(f"clip.after_reduce=false needs a rank's whole gradient, which {stages} splits. Set it true.")


def _check_parallel(config: Config) -> None:
    axis = config.parallel.in_use[0]
    if not config.clip.after_reduce:
        raise InputError(f"clip.after_reduce=false needs a rank's whole gradient, which {axis} splits. Set it true.")


def _check_cuda_graphs(config: Config) -> None:
    clashes = {f"{axis}, whose ranks exchange activations": True for axis in config.parallel.in_use} | {
        f"sharding.stage={config.sharding.stage}, which reduces inside backward": config.sharding.stage > 1,
        f"pipeline.stages={config.pipeline.stages}, whose stages wait for each other": config.pipeline.stages > 1,
        "activation_checkpointing, which rewinds the random generator": bool(config.activation_checkpointing),
        "offload.activations=true, which recomputes the blocks": config.offload.activations,
    }
    for clash, is_set in clashes.items():
        if is_set:
            raise InputError(f"cuda_graphs=true does not combine with {clash}. Change one of the two.")


def warning_seconds(slurm: Slurm) -> int:
    """How long before its time limit a job is told to save."""
    limit = limit_seconds(slurm.time)
    if slurm.signal_s == "auto":
        return min(300, max(1, limit // 4)) if limit else 300
    if limit and slurm.signal_s >= limit:
        raise InputError(
            f"slurm.signal_s={slurm.signal_s} leaves no time to train in slurm.time={slurm.time}. "
            "Lower the first or raise the second."
        )
    return slurm.signal_s


def limit_seconds(time: int | str | None) -> int:
    """A SLURM time limit in seconds; 0 if there is none, or it is not known."""
    if time is None or str(time).upper() in ("UNLIMITED", "INFINITE"):
        return 0
    match = re.fullmatch(r"(?:(?P<days>\d{1,9})-)?(?P<clock>\d{1,9}(?::\d{1,9}){0,2})", str(time), re.ASCII)
    if match is None:
        raise InputError(f"slurm.time cannot be {time!r}. Valid: minutes, HOURS:MM:SS, DAYS-HOURS:MM:SS or UNLIMITED.")
    parts = [int(part) for part in match["clock"].split(":")]
    units = (3600, 60, 1) if match["days"] or len(parts) == 3 else (60, 1)
    return int(match["days"] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def check_ranks(config: Config, ranks: int, given: Set[str] = frozenset()) -> None:
    """Checks the rules that depend on the number of ranks. `given` holds the keys on the command line."""
    _check_axes(config, ranks)
    _check_groups(config, config.sharding_ranks(ranks))
    ranks = config.data_ranks(ranks)
    _check_batch(config.batch.size, config.accumulation, ranks)
    size = config.batch.size
    steps = config.accumulation.steps
    micro_batch = config.accumulation.samples
    if size == "auto" or steps == "auto" or not {"accumulation.steps", "accumulation.micro_batch"} <= given:
        return
    room = steps * micro_batch * ranks
    if room < size:
        raise InputError(
            f"accumulation.steps={steps} x accumulation.micro_batch={micro_batch} x {ranks} rank(s) = {room} "
            f"samples, fewer than batch.size={size}. Give only one of the two, raise one, "
            "or set batch.size=auto."
        )


def _check_axes(config: Config, ranks: int) -> None:
    """The ranks along `context` may be those along `expert` too, so each of the two must fit beside the rest."""
    parallel = config.parallel
    outer = {"pipeline.stages": config.pipeline.stages, "parallel.tensor": parallel.tensor}
    for inner in {"parallel.context": parallel.context}, {"parallel.expert": parallel.expert}:
        left = ranks
        taken = []
        for key, size in (outer | inner).items():
            if size > 1:
                taken.append(f"{key}={size}")
            if left % size:
                proviso = " that the model allows" if key.startswith("parallel") else ""
                raise InputError(
                    f"{' x '.join(taken)} does not divide the number of ranks, {ranks}. Start a multiple of "
                    f"{config.fewest_ranks} ranks, or {set_to_divisor(key, left, proviso)}."
                )
            left //= size


def _sharding_ranks_name(config: Config) -> str:
    return "data-parallel ranks" if config.parallel.context == 1 else "data- and context-parallel ranks"


def _check_groups(config: Config, ranks: int) -> None:
    group_size = config.sharding.group_size
    expert = config.parallel.expert
    if group_size == "auto":
        return
    valid = f"Valid: auto, {divisors(ranks, multiples_of=expert)}."
    if ranks % group_size:
        name = _sharding_ranks_name(config)
        raise InputError(f"sharding.group_size={group_size} does not divide the number of {name}, {ranks}. {valid}")
    if group_size % expert:
        raise InputError(
            f"sharding.group_size={group_size} is no multiple of parallel.expert={expert}, and a sharding group holds "
            f"all the experts. {valid}"
        )


def usual_mode(metric: str) -> str | None:
    """Whether a metric of this name is best at its `min` or its `max`, if the name tells."""
    if re.search(_HIGHER_IS_BETTER, metric):
        return "max"
    return "min" if re.search(_LOWER_IS_BETTER, metric) else None


def warn_of_idle_keys(config: Config, precision: str) -> None:
    """Warns of keys that are set and have no effect beside the others."""
    if config.sharding.stage == 0 and config.groups.broadcast > 1:
        log.warning("groups.broadcast has no effect at sharding.stage=0, where no weights travel")
    if config.sharding.stage == 0 and config.sharding.group_size != "auto" and not config.groups.hierarchical:
        log.warning("sharding.group_size has no effect at sharding.stage=0 without groups.hierarchical")
    if config.sharding.stage < 3 and config.sharding.keep_gathered != "none":
        log.warning("sharding.keep_gathered has no effect below sharding.stage=3, where the weights are always whole")
    if config.pipeline.stages == 1 and config.pipeline != Pipeline():
        log.warning("the pipeline's keys have no effect with pipeline.stages=1")
    if not config.eval.prompts and config.eval.max_new_tokens != Eval().max_new_tokens:
        log.warning("eval.max_new_tokens has no effect without eval.prompts")
    metric = config.eval.metric
    mode = config.eval.mode
    if usual_mode(metric) not in (None, mode):
        log.warning("eval.mode=%s takes what is usually the worst %s for the best", mode, metric)
    scaler = config.scaler
    if isinstance(scaler, AutoScaler) and precision != "fp16":
        defaults = AutoScaler(max_skips=scaler.max_skips)
        if scaler.model_dump() != defaults.model_dump():
            log.warning("scaler=auto does not scale in %s, so its keys have no effect: use scaler=dynamic", precision)
