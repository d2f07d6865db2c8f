"""LLaMA-Factory's config, and its `dataset_info.json`."""

import os
from pathlib import Path

from gacc.launcher.config import source
from gacc.launcher.errors import InputError
from gacc.launcher.importing import adapters, arguments, datasets
from gacc.launcher.importing.batch import Batch
from gacc.launcher.importing.datasets import Dataset
from gacc.launcher.importing.recipe import Recipe
from gacc.launcher.importing.settings import Settings

DATASET_INFO = "dataset_info.json"

_SPELLING = {"early_stopping_patience": "early_stopping_steps"}
_DEFAULTS = arguments.DEFAULTS | {
    "stage": "sft",
    "finetuning_type": "lora",
    "lora_rank": 8,
    "lora_target": "all",
    "cutoff_len": 2048,
    "dataset_dir": "data",
    "mix_strategy": "concat",
    "pref_loss": "sigmoid",
    "quantization_method": "bnb",
    "quantization_type": "nf4",
}
_STAGES = {"sft": "sft", "pt": "hf", "dpo": "dpo", "kto": "kto"}
_LOSSES = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}
_PLAIN_TEMPLATES = ("default", "alpaca", "vicuna", "empty")
_SWITCHED_TEMPLATES = ("qwen3", "qwen3_5", "qwen3_6", "gemma4", "gemma4n", "glm4_moe", "glm4_5v", "glm4_7")
"""Those of models whose own template has `enable_thinking`."""
_OPTIONAL_COLUMNS = ("system", "history", "tools")
"""gacc reads these wherever a row has them, and LLaMA-Factory only if `columns` names them."""
_ADAPTER_KEYS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target", "additional_target", "use_rslora")
_TAGS = ("role_tag", "content_tag", "user_tag", "assistant_tag", "observation_tag", "function_tag", "system_tag")
_USUAL_COLUMNS = {
    "prompt": ("instruction", "prompt"),
    "query": ("input",),
    "response": ("output", "response", "completion"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
"""The names under which gacc finds each column by itself."""


def convert(settings: Settings, dataset_info: Path | None, batch: Batch, recipe: Recipe) -> None:
    settings.spelling = _SPELLING
    settings.defaults = _DEFAULTS
    if "dataset" not in settings and any(key in settings for key in ("export_dir", "infer_backend", "eval_dataset")):
        raise InputError(f"{settings.path} is for exporting, chatting or evaluating. Name the config that trains.")
    _objective(settings, recipe)
    _model(settings, recipe)
    _data(settings, dataset_info, recipe)
    _adapter(settings, recipe)
    arguments.convert(settings, recipe)
    if settings.flag("use_muon"):
        recipe.groups["optimizer"] = "muon"
        recipe.differs("use_muon", arguments.MUON_DIFFERS)
    _precision(settings, recipe)
    _trackers(settings, recipe)

    axes = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")
    arguments.parallel(settings, recipe, *axes)
    batch.default_micro = 8
    batch.read(settings, "per_device_train_batch_size", "gradient_accumulation_steps")
    workers = settings.count("ray_num_workers")
    batch.gpus = batch.gpus or workers


def packs(settings: Settings) -> str | None:
    """The key by which a batch counts packed rows."""
    keys = [key for key in ("neat_packing", "packing") if settings.flag(key)]
    return keys[0] if keys else None


def _objective(settings: Settings, recipe: Recipe) -> None:
    stage = str(settings.text("stage"))
    if stage not in _STAGES:
        raise InputError(
            f"{settings.path} has stage: {stage}, and gacc has no recipe for it. Valid: pt, sft, dpo, kto."
        )
    recipe.base = _STAGES[stage]
    if stage == "kto":
        recipe.carry(settings.number, "pref_beta", "kto_chosen_weight", "kto_rejected_weight")
    if stage != "dpo":
        return
    loss = str(settings.text("pref_loss"))
    recipe.set("task.objective", _LOSSES.get(loss, "dpo"))
    recipe.carry(settings.number, "pref_beta", "simpo_gamma")
    if loss not in _LOSSES:
        recipe.differs("pref_loss", f"DPO's sigmoid loss takes the place of {loss}")
    if loss != "simpo":
        recipe.values.pop("task.gamma", None)


def _model(settings: Settings, recipe: Recipe) -> None:
    if "model_name_or_path" not in settings:
        raise settings.invalid("model_name_or_path", "a model's hub name or folder")
    recipe.carry(settings.text, "model_name_or_path")
    if settings.text("model_revision") != "main":
        recipe.carry(settings.text, "model_revision")
    if settings.flag("train_from_scratch"):
        recipe.set("model.init", "random")
    if coefficient := settings.number("moe_aux_loss_coef"):
        recipe.set("model.config", {"output_router_logits": True, "router_aux_loss_coef": coefficient})


def _data(settings: Settings, dataset_info: Path | None, recipe: Recipe) -> None:
    folder = str(settings.text("dataset_dir"))
    info = dataset_info or datasets.locate(f"{folder}/{DATASET_INFO}", settings.path)
    trained = [_dataset(name, settings, info, recipe) for name in settings.names("dataset")]
    _interleave(settings, trained, recipe)
    datasets.write(trained, "dataset", recipe)
    tested = [_dataset(name, settings, info, recipe, "train") for name in settings.names("eval_dataset")]
    datasets.write_evaluation(tested, settings, recipe)
    recipe.carry(settings.count, "cutoff_len")
    if settings.flag("disable_shuffling"):
        recipe.set("data.shuffle", False)

    template = settings.text("template")
    if recipe.base == "hf":
        if "packing" in settings and not settings.flag("packing"):
            recipe.differs("packing", "gacc joins documents into rows of data.seq_len tokens")
        return
    if template in _PLAIN_TEMPLATES:
        datasets.plain_prompt(f"LLaMA-Factory's {template}", "template", recipe)
    elif template:
        datasets.own_template(template, "template", recipe)
    if "enable_thinking" in settings:
        _thinking(settings.flag("enable_thinking"), template, recipe)
    for key, trained_tokens in {"train_on_prompt": "all", "mask_history": "last"}.items():
        if settings.flag(key) and recipe.base == "sft":
            recipe.set("data.train_on", trained_tokens)


def _thinking(is_enabled: bool, template: str | None, recipe: Recipe) -> None:
    """The web UI writes the key for every model, and gacc refuses a variable that the template does not read."""
    if template in _SWITCHED_TEMPLATES:
        recipe.set("data.template_args.enable_thinking", is_enabled)
    elif not is_enabled:
        recipe.differs("enable_thinking", "any reasoning in the data is trained")


def _interleave(settings: Settings, trained: list[Dataset], recipe: Recipe) -> None:
    shares = settings.names("interleave_probs") or ["1"] * len(trained)
    if settings.text("mix_strategy") == "concat" or len(trained) < 2:
        return
    try:
        for dataset, share in zip(trained, shares, strict=True):
            dataset.weight = float(share)
    except ValueError:
        raise settings.invalid("interleave_probs", "a number for each dataset") from None
    recipe.differs("mix_strategy", "the shares are kept, and an epoch is as many rows as all the datasets have")


def _dataset(
    name: str, settings: Settings, info: Path | None, recipe: Recipe, default_split: str | None = None
) -> Dataset:
    folder = str(settings.text("dataset_dir"))
    if info is None and folder != "ONLINE":
        guess = "the recipe guesses the files. Give it to `gacc import` after the config"
        recipe.differs("dataset", f"{folder}/{DATASET_INFO} was not found, so {guess}")
        return Dataset(name, f"{folder}/{name}.json")
    entries = Settings(source.read(info) if info else {name: {"hf_hub_url": name}}, info or settings.path)
    if name not in entries:
        raise InputError(f"{info} has no dataset {name}, which {settings.path} names. Add it, or correct the name.")
    entry = settings.adopt(entries.section(name))
    entry.skip("formatting", "ranking", "ms_hub_url", "om_hub_url")  # gacc tells the format from the fields.
    field = _text_field(entry, recipe)
    columns = entry.mapping("columns").values()
    unread = [] if recipe.base == "hf" else [column for column in _OPTIONAL_COLUMNS if column not in columns]
    split = entry.text("split") or default_split
    most = settings.count("max_samples")
    if hub_name := entry.text("hf_hub_url"):
        entry.skip("file_name")
        if most and "[" not in (split or ""):
            split = f"{split or 'train'}[:{most}]"
        elif most:
            recipe.differs("max_samples", f"every row of {split} is used")
        return Dataset(name, datasets.on_hub(hub_name, entry.text("subset"), split), field, ignored=unread)

    file = entry.text("file_name")
    if file is None:
        raise InputError(f"{info}: {name} has no file_name or hf_hub_url. Download the data, and give it a file_name.")
    if most or "[" in (split or ""):
        recipe.differs("max_samples" if most else entry.name("split"), "every row of a local file is used")
    places = [entry.path.parent / file, Path(folder, file)]
    return Dataset(name, str(next(filter(os.path.exists, places), places[0])), field, ignored=unread)


def _text_field(entry: Settings, recipe: Recipe) -> str | None:
    """The field that gacc must be told of. Notes the columns and tags that it would not find."""
    tags = entry.section("tags")
    roles = {role: [tags.text(f"{role}_tag")] for role in ("user", "assistant", "system") if f"{role}_tag" in tags}
    are_usual = datasets.are_usual_in_turns([tags.text(tag) for tag in _TAGS if tag in tags])
    if not (are_usual and datasets.keeps_roles(roles)):
        recipe.differs(entry.name("tags"), "gacc knows only the usual names of roles and of a turn's fields")
    columns = entry.section("columns")
    if recipe.base == "hf":
        text_field = columns.text("prompt") or "instruction"
        return None if text_field == "text" else text_field
    if recipe.base == "kto" and columns.text("kto_tag") not in (None, "label", "kto_tag"):
        recipe.set("data.label_field", columns.text("kto_tag"))
    field = columns.text("messages")
    if recipe.base == "dpo" and columns.text("prompt") not in (None, *_USUAL_COLUMNS["prompt"]):
        field = columns.text("prompt")
    for column, usual in _USUAL_COLUMNS.items():
        if columns.text(column) not in (None, field, *usual):
            recipe.differs(columns.name(column), f"rename the field {columns.text(column)} to {usual[0]} in the data")
    return None if field in datasets.CONVERSATION_FIELDS else field


def _adapter(settings: Settings, recipe: Recipe) -> None:
    kind = settings.text("finetuning_type")
    if kind != "lora":
        settings.skip(*_ADAPTER_KEYS)
        if kind != "full":
            recipe.differs("finetuning_type", f"gacc has no {kind}, so all the weights train. lora.rank turns on LoRA")
        return
    saved = settings.names("adapter_name_or_path")
    is_new = settings.flag("create_new_adapter")
    if len(saved) == 1 and not is_new:
        adapters.go_on_from(saved[0], "adapter_name_or_path", recipe)
        settings.skip(*_ADAPTER_KEYS)
    else:
        if saved:
            recipe.differs("adapter_name_or_path", "it is left out. Merge it, and set model.pretrained to the result")
        recipe.carry(settings.count, "lora_rank")
        recipe.set("lora.alpha", settings.number("lora_alpha") or 2 * recipe.values["lora.rank"])
        adapters.dropout(settings, recipe)
        recipe.carry(settings.flag, "use_rslora")
        adapters.targets(settings.names("lora_target"), "lora_target", recipe)
        recipe.carry(settings.names, "additional_target")
    adapters.lora_plus(settings, recipe)
    _quantisation(settings, recipe)


def _quantisation(settings: Settings, recipe: Recipe) -> None:
    bits = settings.count("quantization_bit")
    method = settings.text("quantization_method")
    kind = settings.text("quantization_type")
    is_doubled = settings.flag("double_quantization")
    adapters.quantise(bits, "quantization_bit", recipe)
    if bits != 4:
        return
    if is_doubled:
        recipe.differs("double_quantization", "the scales are not quantised")
    if method not in ("bnb", "bitsandbytes"):
        recipe.differs("quantization_method", f"NF4 takes the place of {method}")
    if kind != "nf4":
        recipe.differs("quantization_type", f"NF4 takes the place of {kind}")


def _precision(settings: Settings, recipe: Recipe) -> None:
    recipe.set("precision", "fp32")
    for name in filter(settings.flag, ("fp16", "bf16")):
        recipe.set("precision", name)
    if settings.flag("pure_bf16"):
        recipe.set("precision", "bf16")
        recipe.differs("pure_bf16", "gacc keeps master weights in fp32")


def _trackers(settings: Settings, recipe: Recipe) -> None:
    trackers = set(settings.names("report_to"))
    settings.skip("run_name")
    if "wandb" in trackers:
        recipe.set("log.wandb", "llamafactory")
    if "tensorboard" in trackers:
        recipe.set("log.tensorboard", True)
    if trackers & {"wandb", "tensorboard"}:
        recipe.carry(settings.text, "run_name")
    if trackers - {"wandb", "tensorboard", "none"}:
        recipe.differs("report_to", "gacc's trackers are log.wandb and log.tensorboard")
