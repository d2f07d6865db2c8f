"""DeepSpeed's JSON. Its values win over those of the trainer's config, which fills in each `auto`."""

from typing import Any

from gacc.launcher.importing import arguments
from gacc.launcher.importing.batch import Batch
from gacc.launcher.importing.recipe import Recipe
from gacc.launcher.importing.settings import Settings

_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "lamb": "lamb", "sgd": "sgd"}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_DTYPES = {"fp32": "fp32", "fp16": "fp16", "bf16": "bf16", "bfp16": "bf16"}
_SCALER_KEYS = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")


def without_auto(tree: dict[str, Any]) -> dict[str, Any]:
    """The config with no key that is `auto`."""
    return {
        key: without_auto(value) if isinstance(value, dict) else value for key, value in tree.items() if value != "auto"
    }


def convert(settings: Settings, batch: Batch, recipe: Recipe) -> None:
    batch.read(settings, "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
    arguments.clip(settings.number("gradient_clipping"), recipe)
    _optimizer(settings.section("optimizer"), recipe)
    _schedule(settings.section("scheduler"), recipe)
    _precision(settings, recipe)
    _layout(settings, recipe)


def _optimizer(optimizer: Settings, recipe: Recipe) -> None:
    name = optimizer.text("type")
    if name is None:
        return
    choice = _OPTIMIZERS.get(name.lower(), "adamw")
    recipe.groups["optimizer"] = choice
    if name.lower() not in _OPTIMIZERS:
        recipe.differs(optimizer.name("type"), f"AdamW takes the place of {name}")
    params = optimizer.section("params")
    recipe.set("optimizer.lr", params.number("lr"))
    arguments.min_lr_ratio(recipe.min_lr_ratio, recipe)
    recipe.values.setdefault("optimizer.weight_decay", 0)
    recipe.carry(params.number, "weight_decay")
    if choice == "sgd":
        recipe.set("optimizer.momentum", params.number("momentum"))
        recipe.values.pop("optimizer.betas", None)
        recipe.values.pop("optimizer.eps", None)
        return
    recipe.set("optimizer.betas", params.get("betas"))
    recipe.set("optimizer.eps", params.number("eps"))
    if "adam_w_mode" in params and not params.flag("adam_w_mode"):
        recipe.differs(params.name("adam_w_mode"), "weight decay is decoupled")
    if recipe.values["optimizer.weight_decay"]:
        recipe.differs(params.name("weight_decay"), "biases and norms get none")


def _schedule(scheduler: Settings, recipe: Recipe) -> None:
    name = scheduler.text("type")
    if name is None:
        return
    params = scheduler.section("params")
    if name not in _SCHEDULES:
        recipe.differs(scheduler.name("type"), f"gacc has no {name}, so choose a schedule")
        return
    recipe.groups["schedule"] = _SCHEDULES[name]
    for key in ("schedule.min_lr", "schedule.power", "schedule.decay_steps"):  # They were for the trainer's schedule.
        recipe.values.pop(key, None)
    recipe.set("optimizer.lr", params.number("warmup_max_lr"))
    if "warmup_num_steps" in params:
        recipe.values.pop("schedule.warmup_ratio", None)
        recipe.set("schedule.warmup_steps", params.count("warmup_num_steps", least=0))
    if params.text("warmup_type") != "linear":
        recipe.differs(params.name("warmup_type"), "the warm-up is linear, and not logarithmic")
    for key in filter(params.number, ("warmup_min_lr", "warmup_min_ratio")):
        recipe.differs(params.name(key), "the warm-up starts from 0")
    if name == "WarmupDecayLR":
        recipe.set("schedule.min_lr", 0)
    elif name == "WarmupCosineLR":
        params.defaults = {"cos_min_ratio": 1e-4}
        arguments.min_lr_ratio(params.number("cos_min_ratio"), recipe)
    steps = params.count("total_num_steps")
    if recipe.base is None:
        recipe.set("train.steps", steps)
    elif steps not in (None, recipe.values.get("train.steps")):
        recipe.differs(params.name("total_num_steps"), "the schedule spans the whole run")


def _precision(settings: Settings, recipe: Recipe) -> None:
    sections = {name: settings.section(name) for name in ("fp16", "bf16")}
    for name, section in sections.items():
        if section.flag("enabled"):
            recipe.set("precision", name)
    if "precision" not in recipe.values and all("enabled" in section for section in sections.values()):
        recipe.set("precision", "fp32")
    for owner, key in (settings.section("data_types"), "grad_accum_dtype"), (settings, "communication_data_type"):
        dtype = owner.text(key)
        if dtype not in (None, *_DTYPES):
            raise owner.invalid(key, "fp32, bf16, fp16")
        recipe.carry({key: _DTYPES.get(str(dtype))}.get, key)

    fp16 = sections["fp16"]
    fp16.skip(*_SCALER_KEYS)
    if recipe.values.get("precision") != "fp16":
        return
    if scale := fp16.number("loss_scale"):
        recipe.groups["scaler"] = "static"
        recipe.set("scaler.scale", scale)
        return
    fp16.defaults = {"initial_scale_power": 16, "loss_scale_window": 1000, "hysteresis": 2}
    recipe.groups["scaler"] = "dynamic"
    recipe.set("scaler.scale", 2 ** min(fp16.count("initial_scale_power", least=0) or 0, 32))
    recipe.carry(fp16.count, "loss_scale_window", "hysteresis")
    recipe.set("scaler.min_scale", fp16.number("min_loss_scale") or None)


def _layout(settings: Settings, recipe: Recipe) -> None:
    zero = settings.section("zero_optimization")
    stage = zero.count("stage", least=0) or 0
    if stage > 3:
        raise zero.invalid("stage", "0, 1, 2, 3")
    recipe.set("sharding.stage", stage)
    group_size = zero.count("mics_shard_size", least=-1) or 0
    if group_size > 0:
        recipe.set("sharding.group_size", group_size)
    if zero.flag("cpu_offload") or zero.mapping("offload_optimizer").get("device") in ("cpu", "nvme"):
        recipe.set("offload.optimizer", True)
    zero.skip("offload_optimizer")
    recipe.carry(settings.section("activation_checkpointing").flag, "cpu_checkpointing")
    if settings.mapping("compile") and not settings.mapping("compile").get("disable"):
        recipe.set("compile", True)
    ranks = settings.section("tensor_parallel").count("autotp_size", least=0)
    if ranks and ranks > 1:
        recipe.set("parallel.tensor", ranks)
