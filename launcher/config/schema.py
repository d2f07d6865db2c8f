"""The launcher's config keys, each with its type, limits and default."""

import math
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from gacc import conf
from gacc.launcher.config.nodes import Count, Fraction, Loading, Node, PathText, Slot, TaskSettings, key

Auto = Literal["auto"]
Dtype = Literal["fp32", "bf16", "fp16"]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Rate = Annotated[float, Field(ge=0, le=1e30)]
"""A rate or a factor, which must fit in fp32."""
Epsilon = Annotated[float, Field(gt=0, le=1e30)]
Scale = Annotated[float, Field(gt=0, le=3e38)]
Communicators = Annotated[int, Field(ge=1, le=256)]
Gpus = Annotated[int, Field(ge=0, le=1024)]
TypedGpus = Annotated[str, Field(pattern=r"^[\w.+-]+:\d{1,3}$", description="a type and a count, as in a100:8")]
MAX_SAMPLES = 10_000_000
MAX_MICRO_BATCHES = 1_000_000
_GRES_GPUS = re.compile(r"(?:--)?gres[= ](?:.*,)?gpu(?::[^:,]+?)??(?::(?P<count>\d{1,4}))?(?:,|$)")
"""sbatch's `--gres=gpu[:TYPE][:COUNT]`, alone or among other resources."""

TASK_SETTINGS: TaskSettings = pkgutil.resolve_name(conf.TASK_SETTINGS)
if TYPE_CHECKING:  # The launcher reads no other keys of these two sections.
    Model = Node
    Data = Loading
else:
    Model = TASK_SETTINGS.model
    Data = TASK_SETTINGS.data


def target(path: str) -> Any:
    return Field(default=path, alias="_target_", description="The class to build")


class Train(Node):
    steps: Count | None = key(None, "Optimizer updates to apply")
    epochs: Annotated[float, Field(gt=0, le=1e12)] | None = key(
        None, "Passes over the data, instead of `steps`; with neither, one pass"
    )


class Batch(Node):
    size: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] | Auto = key(
        32, "Samples in an update, across all ranks; `auto`: micro_batch x steps x ranks"
    )


class Accumulation(Slot):
    launcher_keys = frozenset({"steps", "micro_batch", "micro_tokens", "dtype"})

    target: str = target("gacc.launcher.strategies.accumulation.EvenSplit")
    steps: Annotated[int, Field(ge=1, le=MAX_MICRO_BATCHES)] | Auto = key(
        "auto", "Micro-batches for each rank in an update; `auto`: the fewest that fit"
    )
    micro_batch: Count | Auto = key(
        "auto", "The most samples in a micro-batch when `steps` is `auto`; `auto`: 16, or no limit with BatchNorm"
    )
    micro_tokens: Count | None = key(
        None, "The most tokens in a micro-batch, for a task with `length(sample)`; a longer sample runs alone"
    )
    dtype: Dtype = key("fp32", "Precision of the running gradient sum")

    @property
    def samples(self) -> int:
        """`micro_batch` as a number, for a model with no BatchNorm."""
        return 16 if self.micro_batch == "auto" else self.micro_batch


class Lora(Node):
    rank: Annotated[int, Field(ge=1, le=65_536)] | None = key(
        None, "Freeze the model and train adapters of this rank; null is off"
    )
    alpha: Annotated[float, Field(gt=0, le=1e9)] | None = key(
        None, "An adapter's output is scaled by `alpha` / `rank`; null: 2 x `rank`"
    )
    dropout: Fraction = key(0.0, "Dropout on an adapter's input")
    targets: Annotated[list[str], Field(min_length=1)] | None = key(
        None, "Patterns of the names of the linear layers to adapt; null: every one in the blocks"
    )
    also_train: list[str] = key([], "Patterns of the names of parameters that train whole, beside the adapters")


class Optimizer(Slot):
    launcher_keys = frozenset({"lr", "no_decay", "lr_multipliers"})

    lr: Rate = key(1e-3, "Peak learning rate")
    no_decay: list[str] = key([], "Patterns of parameter names that get no weight decay")
    lr_multipliers: dict[str, Rate] = key({}, "Pattern of parameter names to a factor on `lr`")


class AdamW(Optimizer):
    target: str = target("gacc.ops.optimizers.AdamW")
    betas: tuple[Fraction, Fraction] = key((0.9, 0.999), "Decay rates of the two moments")
    eps: Epsilon = key(1e-8, "Added to the root of the second moment")
    weight_decay: Rate = key(0.01, "Decoupled weight decay")


class Lamb(AdamW):
    target: str = target("gacc.ops.optimizers.Lamb")
    eps: Epsilon = key(1e-6, "Added to the root of the second moment")
    always_adapt: bool = key(True, "Apply the trust ratio to tensors with no decay too")
    master_param_norm: bool = key(True, "Take a tensor's norm from its fp32 master, not its working copy")


class Muon(AdamW):
    target: str = target("gacc.ops.optimizers.Muon")
    weight_decay: Rate = key(0.1, "Decoupled weight decay")
    momentum: Fraction = key(0.95, "Decay rate of the matrices' Nesterov momentum")
    ns_steps: Annotated[int, Field(ge=1, le=99)] = key(5, "Newton-Schulz iterations on each matrix")
    ns_dtype: Literal["auto", "bf16", "fp32"] = key(
        "auto", "Precision of the iterations; `auto`: bf16 in low precision, else fp32"
    )
    adamw: list[str] = key([], "Patterns of the names of more matrices for AdamW to take")


class Sgd(Optimizer):
    target: str = target("gacc.ops.optimizers.Sgd")
    momentum: Fraction = key(0.0, "Momentum, as in `torch.optim.SGD`")
    weight_decay: Rate = key(0.0, "L2 penalty added to the gradient")


class Ema(Node):
    decay: Fraction | None = key(None, "Keep a moving average of the weights, with this decay an update; null is off")


class Schedule(Slot):
    pass


class Constant(Schedule):
    target: str = target("gacc.launcher.strategies.schedule.Constant")
    warmup_steps: Natural = key(
        0, "Updates over which the rate climbs to its peak; a shipped recipe's is cut to a third of the run"
    )


class Linear(Constant):
    target: str = target("gacc.launcher.strategies.schedule.Linear")
    min_lr: NonNegative = key(0.0, "The rate that the decay ends at")


class Cosine(Linear):
    target: str = target("gacc.launcher.strategies.schedule.Cosine")


class Poly(Linear):
    target: str = target("gacc.launcher.strategies.schedule.Poly")
    power: Positive = key(0.5, "Degree of the decay")
    from_start: bool = key(False, "Count the decay from the first update, as NVIDIA's BERT does, not from the peak")


class Wsd(Linear):
    target: str = target("gacc.launcher.strategies.schedule.Wsd")
    decay_steps: Natural | None = key(None, "The last updates, over which the rate falls; null: a fifth of the run")

    def decay_length(self, steps: int) -> int:
        return steps // 5 if self.decay_steps is None else self.decay_steps


class Clip(Node):
    max_norm: Positive | None = key(1.0, "Limit on the global gradient norm; null is off")
    after_reduce: bool = key(True, "False: each rank clips its own gradient before the reduction")


class Bucket(Slot):
    launcher_keys = frozenset({"overlap", "reduce_dtype", "direct"})

    target: str = target("gacc.launcher.strategies.buckets.BySize")
    size_mb: Annotated[float, Field(gt=0, le=1e12)] = key(25.0, "A bucket closes at this many MiB of gradients")
    overlap: bool = key(True, "Reduce buckets while backward runs")
    reduce_dtype: Dtype | Auto = key("auto", "Precision on the wire; `auto`: that of `accumulation.dtype`")
    direct: bool = key(True, "Linear and Embedding write their gradients straight into the bucket")


class Scaler(Slot):
    launcher_keys = frozenset({"max_skips"})

    max_skips: Count = key(5, "Stop after this many skips in a row that no smaller scale can mend")


class NoScaler(Scaler):
    target: str = target("gacc.launcher.strategies.scaler.NoScaler")


class StaticScaler(Scaler):
    target: str = target("gacc.launcher.strategies.scaler.StaticScaler")
    scale: Scale = key(65536.0, "The fixed or first loss scale")


class DynamicScaler(StaticScaler):
    target: str = target("gacc.launcher.strategies.scaler.DynamicScaler")
    growth_factor: Annotated[float, Field(gt=1)] = key(2.0, "Multiplies the scale after a clean interval")
    backoff_factor: Annotated[float, Field(gt=0, lt=1)] = key(0.5, "Multiplies the scale on overflow")
    growth_interval: Count = key(2000, "Clean updates in a row before the scale grows")
    hysteresis: Count = key(1, "Overflows since the scale last grew before it backs off")
    min_scale: Positive = key(1.0, "The scale never falls below this")
    max_scale: Positive = key(2.0**32, "The scale never grows above this")


class AutoScaler(DynamicScaler):
    """The scaler that is dynamic in fp16, and none in any other precision."""

    target: str = target("gacc.launcher.strategies.scaler.auto")


class Sharding(Slot):
    launcher_keys = frozenset({"stage", "group_size", "overlap", "embeddings", "keep_whole", "keep_gathered"})

    target: str = target("gacc.launcher.strategies.sharding.Zero")
    stage: Literal[0, 1, 2, 3] = key(1, "Shard nothing (0), optimizer state (1), gradients too (2), weights too (3)")
    group_size: Count | Auto = key(
        "auto", "Ranks that share one copy of the state; `auto`: the node if hierarchical, else all"
    )
    overlap: bool = key(True, "Updated parameters travel while the next forward runs")
    embeddings: bool | Auto = key(
        "auto", "Stage 3 shards the embeddings and the head too; `auto`: unless the task builds its model whole"
    )
    keep_whole: list[str] = key([], "Patterns of parameter names whose weights stage 3 leaves whole on every rank")
    keep_gathered: Literal["none", "backward", "update"] = key(
        "none", "Stage 3 keeps gathered weights until their `backward` or the `update`: more memory, less traffic"
    )


class Pipeline(Slot):
    launcher_keys = frozenset({"stages"})

    target: str = target("gacc.launcher.strategies.pipeline.Schedules")
    stages: Annotated[int, Field(ge=1, le=10_000)] = key(1, "Parts that the model is split into, each on its own ranks")
    schedule: Literal["1f1b", "gpipe"] = key("1f1b", "The order of forward and backward passes")


class Groups(Node):
    broadcast: Communicators = key(1, "Communicators that take parameter broadcasts in turn")
    reduce: Communicators = key(1, "Communicators that take gradient reductions in turn")
    hierarchical: bool = key(False, "Reduce inside each sharding group, then only that slice across groups")
    compute_stream: bool = key(False, "Issue collectives in order on the compute stream, with no overlap")


class Ops(Node):
    backend: Literal["auto", "triton", "inductor", "torch"] = key("auto", "What runs the optimizer's passes")
    fused: bool = key(True, "Fuse the layers of `gacc.ops.fused`, which the shipped models call")


class Launch(Node):
    nproc: Annotated[int, Field(ge=1, le=1024)] | Auto = key(
        "auto", "Ranks on this machine; `auto`: one for each GPU, else 1"
    )
    timeout_s: Positive = key(600.0, "How long a rank may go without progress before the job is ended")
    max_restarts: Natural = key(0, "Restarts from the last checkpoint after a rank crashes or stalls")


class Slurm(Node):
    """What `gacc submit` asks for. Null leaves a choice to the cluster."""

    nodes: Annotated[int, Field(ge=1, le=100_000)] = key(1, "Nodes for `gacc submit`")
    gpus_per_node: Gpus | TypedGpus | None = key(None, "GPUs on each node, one for each rank")
    time: Count | str | None = key(None, "Time limit: minutes, `12:00:00` or `2-00:00:00`")
    partition: str | None = key(None, "The partition to submit to")
    account: str | None = key(None, "The account to charge")
    dependency: str | None = key(None, "Jobs to wait for, as in `afterok:123`")
    signal_s: Annotated[int, Field(ge=1, le=65535)] | Auto = key(
        "auto", "Seconds before the time limit to save and requeue; `auto`: a quarter of it, at most 300"
    )
    setup: str | list[str] = key([], "Shell lines that run before the ranks start")
    extra: dict[str, str | int | bool] | list[str] = key({}, "More sbatch options, as in `slurm.extra.mem=64G`")

    @property
    def gres_gpus(self) -> int | None:
        """The GPUs for each node that `extra` asks for with `--gres`."""
        options = self.extra
        if isinstance(options, dict):
            options = [f"{name}={value}" for name, value in options.items()]
        for option in options:
            if match := _GRES_GPUS.match(option):
                return int(match["count"] or 1)
        return None

    @property
    def gpus(self) -> int | None:
        """The GPUs for each node, however they were asked for."""
        if self.gpus_per_node is None:
            return self.gres_gpus
        return int(str(self.gpus_per_node).rpartition(":")[2])


class Run(Node):
    dir: PathText | None = key(None, "The run folder; null makes a new one under `runs/`")


class Checkpoint(Node):
    every: Count | None = key(None, "Updates between checkpoints; a run always ends with one")
    every_minutes: Positive | None = key(30.0, "The longest time between checkpoints")
    keep: Count | None = key(2, "How many of the newest to keep; null keeps all")
    keep_best: bool = key(False, "Also save and keep the one with the best `eval.metric`")
    staging_mb: Annotated[float, Field(ge=0, le=1e12)] | Auto = key(
        "auto",
        "MiB that a rank copies to save in the background; `auto`: 64 on CPU, its part of half the node's on GPUs",
    )
    init_from: PathText | None = key(None, "A run folder or checkpoint whose weights a new run starts from")
    init_moments: bool = key(False, "With `init_from`, take the optimizer's moments too")
    init_step_count: bool = key(True, "With `init_moments`, bias correction goes on counting; false counts from 1")
    branch_from: PathText | None = key(
        None, "A run folder or checkpoint that a new run goes on from: its weights, moments, step and place in the data"
    )
    allow_new_data: bool = key(False, "Resume even if the data, `seed` or `data.shuffle` has changed")


class Eval(Node):
    every: Count | None = key(None, "Updates between evaluations; a run always ends with one")
    metric: Annotated[str, Field(min_length=1)] = key(
        "eval_loss", "The field of an eval row that `checkpoint.keep_best`, `patience` and `gacc export --best` follow"
    )
    mode: Literal["min", "max"] = key(
        "min",
        "Whether the lowest or the highest `metric` is best; unless set, `max` for accuracy, F1, AUC or a correlation",
    )
    patience: Count | None = key(None, "End the run after this many evaluations in a row with no new best")
    prompts: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=256)] = key(
        [], "Texts that are continued greedily at each evaluation, into `samples.jsonl`"
    )
    max_new_tokens: Annotated[int, Field(ge=1, le=16_384)] = key(64, "The most tokens that continue a prompt")

    def cost(self, value: float | None) -> float:
        """A value of `metric`, turned so that lower is better. A missing one or a NaN is the worst."""
        if value is None or math.isnan(value):
            return math.inf
        return value if self.mode == "min" else -value


class Log(Node):
    every: Count = key(10, "Updates between progress lines when the output is not a terminal")
    tensorboard: bool = key(False, "Write TensorBoard events in the run folder")
    wandb: str | None = key(None, "A Weights & Biases project to log to")


class Profile(Node):
    steps: Natural = key(0, "Updates to trace with `torch.profiler`")
    after: Natural = key(3, "Updates to run first, so that warming up is not in the trace")


class Config(Node):
    seed: Seed = key(0, "Seeds the weights, the sample order, masking and dropout")
    deterministic: bool = key(False, "On a GPU, repeat a run bit for bit, and key attention's dropout by the sample")
    device: Literal["auto", "cpu", "cuda"] = key("auto", "`auto`: CUDA if there is a GPU")
    precision: Dtype | Auto = key("auto", "`auto`: bf16 on a GPU that has it, else fp16; fp32 on CPU")
    compile: bool = key(False, "Apply `torch.compile` to the model's blocks")
    cuda_graphs: bool = key(False, "Replay each micro-batch of a shape seen before as one CUDA graph")
    activation_checkpointing: bool = key(False, "Recompute each block in backward")

    task: Slot
    model: Model | None = None
    data: Data = Data()
    train: Train = Train()
    batch: Batch = Batch()
    accumulation: Accumulation = Accumulation()
    lora: Lora = Lora()
    optimizer: Optimizer = AdamW()
    schedule: Schedule = Constant()
    clip: Clip = Clip()
    ema: Ema = Ema()
    bucket: Bucket = Bucket()
    scaler: Scaler = AutoScaler()
    sharding: Sharding = Sharding()
    groups: Groups = Groups()
    pipeline: Pipeline = Pipeline()
    ops: Ops = Ops()
    launch: Launch = Launch()
    slurm: Slurm = Slurm()
    run: Run = Run()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()
    logger: Slot | None = None
    callbacks: dict[str, Slot] | None = key(None, "Named classes whose hooks are called as the run goes on")
    profile: Profile = Profile()

    def override(self, values: Mapping[str, Any]) -> "Config":
        """An unchecked copy with other values, by `section.key` or by a top-level name."""
        config = self
        for dotted, value in values.items():
            name, _, inner = dotted.partition(".")
            if inner:
                value = getattr(config, name).model_copy(update={inner: value})
            config = config.model_copy(update={name: value})
        return config

    def in_folder(self, path: Path | None) -> "Config":
        return self.override({"run.dir": None if path is None else str(path)})
