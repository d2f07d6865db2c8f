"""Axolotl's config."""

from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.launcher.importing import adapters, arguments, datasets
from gacc.launcher.importing.batch import Batch
from gacc.launcher.importing.datasets import Dataset
from gacc.launcher.importing.dropped import SPEED_PLUGINS
from gacc.launcher.importing.recipe import Recipe
from gacc.launcher.importing.settings import Settings

_SPELLING = {
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "num_train_epochs": "num_epochs",
    "val_size": "val_set_size",
    "eval_dataset": "test_datasets",
}
_DEFAULTS = arguments.DEFAULTS | {
    "lr_scheduler_type": "cosine",
    "num_train_epochs": 1,
    "warmup_ratio": 0.03,
    "sequence_len": 512,
    "excess_length_strategy": "drop",
    "bf16": "auto",
    "shuffle_merged_datasets": True,
    "pretrain_multipack_attn": True,
    "cpo_alpha": 1,
}
_PREFERENCES = {"dpo": "dpo", "ipo": "dpo", "orpo": "dpo", "simpo": "dpo", "kto": "kto"}
_OTHER_OBJECTIVES = ("reward_model", "process_reward_model", "diffusion", "diffusion_lm")
_OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
_TEXT_TYPES = ("completion", "pretrain")
_FILE_TYPES = ("json", "csv", "parquet", "arrow", "text")
_ENDINGS = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".gz", ".zst")
_ADAPTER_KEYS = ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_target_linear")
_ADAPTER_KEYS_OF_PEFT = ("lora_target_parameters", "lora_modules_to_save", "peft_use_rslora")
_TEMPLATE_KEYS = ("chat_template", "chat_template_jinja")
_USUAL_IN_A_DATASET = {
    "roles_to_train": ["assistant"],
    "train_on_eos": "turn",
    "train_on_eot": "turn",
    "field_tools": "tools",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "weight": 1,
}


def convert(settings: Settings, batch: Batch, recipe: Recipe) -> None:
    settings.spelling = _SPELLING
    settings.defaults = _DEFAULTS
    entries = _entries(settings)
    _objective(settings, entries, recipe)
    _model(settings, recipe)
    _data(settings, entries, recipe)
    _adapter(settings, recipe)
    arguments.convert(settings, recipe)
    if recipe.groups["schedule"] == "cosine":
        arguments.min_lr_ratio(settings.number("cosine_min_lr_ratio"), recipe)
    if settings.number("warmup_steps") == 0:  # Here it wins over a ratio.
        recipe.values.pop("schedule.warmup_ratio", None)
        recipe.set("schedule.warmup_steps", 0)
    if "schedule.warmup_ratio" in recipe.values and not ("warmup_ratio" in settings or "warmup_steps" in settings):
        recipe.differs("warmup_ratio", "Axolotl's default, 3% of the run, is not limited to 100 updates here")
    _precision(settings, recipe)
    _trackers(settings, recipe)
    _layout(settings, batch, recipe)


def packs(settings: Settings) -> str | None:
    """The key by which a batch counts packed rows."""
    return "sample_packing" if settings.flag("sample_packing") else None


def _entries(settings: Settings) -> list[Settings]:
    pretraining = settings.get("pretraining_dataset")
    if not pretraining:
        return settings.sections("datasets")
    if isinstance(pretraining, str):
        return [Settings({"path": pretraining}, settings.path)]
    return settings.sections("pretraining_dataset")


def _objective(settings: Settings, entries: list[Settings], recipe: Recipe) -> None:
    for key in filter(settings.is_on, _OTHER_OBJECTIVES):
        raise InputError(f"{settings.path} sets {key}, and gacc has no recipe for that kind of training.")
    method = settings.text("rl")
    if method is None:
        are_texts = [entry.get("type") in _TEXT_TYPES for entry in entries]
        if any(are_texts) and not all(are_texts):
            raise InputError(f"{settings.path} mixes plain text with conversations, and a run here takes one kind.")
        recipe.base = "hf" if "pretraining_dataset" in settings or any(are_texts) else "sft"
        return
    if method not in _PREFERENCES:
        raise InputError(
            f"{settings.path} has rl: {method}, and gacc has no recipe for it. Valid: dpo, orpo, simpo, kto."
        )
    recipe.base = _PREFERENCES[method]
    recipe.carry(settings.number, "orpo_alpha", "dpo_beta", "rl_beta")
    recipe.set("task.beta", settings.section("trl").number("beta"))
    if method == "kto":
        recipe.carry(settings.number, "kto_desirable_weight", "kto_undesirable_weight")
    elif method == "ipo":
        recipe.differs("rl", "DPO's loss takes the place of IPO's")
    else:
        recipe.set("task.objective", method)
    if method == "simpo":
        recipe.carry(settings.number, "simpo_gamma")
        if settings.number("cpo_alpha"):
            recipe.differs("cpo_alpha", "SimPO adds no cross-entropy of the chosen replies, as if this were 0")


def _model(settings: Settings, recipe: Recipe) -> None:
    if "base_model" not in settings:
        raise settings.invalid("base_model", "a model's hub name or folder")
    recipe.carry(settings.text, "base_model", "revision_of_model", "model_revision", "tokenizer_config")
    recipe.carry(settings.mapping, "model_config", "overrides_of_model_config")
    if settings.text("base_model_config") not in (None, settings.text("base_model")):
        recipe.differs("base_model_config", "the config is that of base_model, which model.config.KEY changes")
    if settings.flag("reinit_weights"):
        recipe.set("model.init", "random")
    if settings.mapping("special_tokens").keys() - {"pad_token"}:  # No padding is ever trained on.
        recipe.differs("special_tokens", "the tokenizer keeps its own")
    if plugins := [name for name in settings.names("plugins") if not name.endswith(SPEED_PLUGINS)]:
        recipe.differs("plugins", f"gacc has no {', '.join(name.rpartition('.')[2] for name in plugins)}")


def _data(settings: Settings, entries: list[Settings], recipe: Recipe) -> None:
    datasets.write([each for entry in entries for each in _datasets(entry, recipe)], "datasets", recipe)
    tested = settings.sections("eval_dataset")
    datasets.write_evaluation(
        [each for entry in tested for each in _datasets(entry, recipe, "train")], settings, recipe
    )
    recipe.carry(settings.count, "sequence_len")
    if not settings.flag("shuffle_merged_datasets"):
        recipe.differs("shuffle_merged_datasets", "each epoch is shuffled, unless you set data.shuffle=false")
    if recipe.base == "hf":
        _text(settings, recipe)
        return

    overlong = str(settings.text("excess_length_strategy")).lower()
    if overlong not in _OVERLONG:
        raise settings.invalid("excess_length_strategy", ", ".join(_OVERLONG))
    recipe.set("data.overlong", _OVERLONG[overlong])
    if settings.flag("train_on_inputs") and recipe.base == "sft":
        recipe.set("data.train_on", "all")
    recipe.carry(settings.mapping, "chat_template_kwargs")
    _templates(settings, [*entries, *tested], recipe)
    for entry in (*entries, *tested):
        _prompt(entry, recipe)


def _text(settings: Settings, recipe: Recipe) -> None:
    settings.skip("train_on_inputs", "chat_template", "streaming_multipack_buffer_size")
    keeps_apart = settings.flag("pretrain_multipack_attn") or "pretraining_dataset" not in settings
    if settings.flag("sample_packing"):
        recipe.set("data.mask_documents", keeps_apart)
    else:
        recipe.differs("sample_packing", "it is off there, and gacc joins documents into rows of data.seq_len tokens")
    if "pretraining_dataset" in settings:
        recipe.differs("pretraining_dataset", "gacc does not stream, so it downloads and tokenises all of the dataset")


def _datasets(entry: Settings, recipe: Recipe, default_split: str | None = None) -> list[Dataset]:
    """The dataset of an entry, or one for each of its local `data_files`."""
    path = entry.text("path")
    if path is None:
        raise entry.invalid("path", "a file, a folder or a dataset's hub name")
    field = _text_field(entry, recipe)
    split = entry.text("split")
    found = datasets.locate(path, entry.path)
    is_local = found is not None or path.startswith((".", "/", "~")) or path.endswith(_ENDINGS) or path.count("/") > 1
    entry.skip("ds_type")
    if "data_files" in entry and (is_local or path in _FILE_TYPES):
        files = [datasets.locate(name, entry.path) or name for name in entry.names("data_files")]
    elif not is_local or _is_a_dataset(found, entry):
        source = datasets.on_hub(str(found or path), entry.text("name"), split or default_split)
        if "data_files" in entry:
            recipe.differs(entry.name("data_files"), "all the dataset is read. Download the files, and set data.path")
            entry.skip("data_files")
        return [Dataset(Path(path).name, source, field)]
    else:
        files = [found or path]
    if "://" in path:
        recipe.differs(entry.name("path"), "gacc reads no URL. Download the data, and set data.path")
    if split and "[" in split:
        recipe.differs(entry.name("split"), "every row of the file is used")
    return [Dataset(Path(file).stem, str(file), field) for file in files]


def _is_a_dataset(folder: Path | None, entry: Settings) -> bool:
    """Whether a local path needs the `datasets` package."""
    if folder is None or not folder.is_dir():
        return False
    is_saved = any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))
    return is_saved or "name" in entry or "split" in entry


def _text_field(entry: Settings, recipe: Recipe) -> str | None:
    """The field that gacc must be told of. Notes the keys that ask for another reading of the rows than gacc's."""
    for key, usual in _USUAL_IN_A_DATASET.items():
        if entry.get(key) not in (None, usual):
            recipe.differs(entry.name(key), f"it counts as {usual[0] if isinstance(usual, list) else usual}")
    for key in ("message_field_role", "message_field_content", "message_property_mappings", "roles"):
        value = entry.get(key)
        groups = value.values() if isinstance(value, dict) else [value]
        names = [name for group in groups for name in (group if isinstance(group, list) else [group]) if name]
        swaps_roles = key == "roles" and isinstance(value, dict) and not datasets.keeps_roles(value)
        if swaps_roles or not datasets.are_usual_in_turns(names):
            recipe.differs(entry.name(key), "gacc knows only the usual names of roles and of a turn's fields")
    if recipe.base == "hf":
        entry.skip("type")
        field = entry.text("field") or entry.text("text_column")
        return None if field == "text" else field
    field = entry.text("field_messages")
    return None if field in datasets.CONVERSATION_FIELDS else field


def _templates(settings: Settings, entries: list[Settings], recipe: Recipe) -> None:
    """A dataset's template comes before the config's. A run here has one, so it takes that of the first dataset."""
    settings.skip(*_TEMPLATE_KEYS)
    owners = [entry if any(key in entry for key in _TEMPLATE_KEYS) else settings for entry in entries]
    first, *others = owners or [settings]
    _template(first, recipe)
    for owner in others:
        if _template_of(owner) != _template_of(first):
            recipe.differs(owner.name("chat_template"), "every dataset is written with the template of the first")


def _template_of(owner: Settings) -> tuple[str, str | None]:
    return owner.text("chat_template") or "tokenizer_default", owner.text("chat_template_jinja")


def _template(owner: Settings, recipe: Recipe) -> None:
    name, jinja = _template_of(owner)
    key = owner.name("chat_template")
    fallback = name.removeprefix("tokenizer_default_fallback_")
    if jinja:
        if "{" in jinja:
            recipe.differs(owner.name("chat_template_jinja"), "save it as a file, and set data.chat_template to that")
        else:
            recipe.set("data.chat_template", str(datasets.locate(jinja, owner.path) or jinja))
    elif fallback != name and datasets.seems_to_chat(recipe.values["model.pretrained"]):
        recipe.differs(key, "the model's own chat template is used. If it has none, set data.chat_template=chatml")
    elif fallback != name:
        recipe.set("data.chat_template", "chatml")
        recipe.differs(key, "chatml is used. If the model has a template of its own, set data.chat_template=null")
    elif name != "tokenizer_default":
        datasets.own_template(name, key, recipe)


def _prompt(entry: Settings, recipe: Recipe) -> None:
    kind = entry.get("type")
    key = entry.name("type")
    if not isinstance(kind, str):
        recipe.differs(key, "gacc takes no format of your own, and no tokenised rows. See the formats in docs/sft.md")
    elif kind.startswith("alpaca"):
        datasets.plain_prompt("Alpaca", key, recipe)
    elif kind.partition(".")[0] not in ("chat_template", "sharegpt"):
        if kind.startswith("chatml."):
            recipe.set("data.chat_template", "chatml")
        recipe.differs(key, f"gacc has no {kind}. It finds a row's format by the usual field names")


def _adapter(settings: Settings, recipe: Recipe) -> None:
    kind = settings.text("adapter")
    is_4_bit = settings.flag("load_in_4bit")
    if kind is None:
        settings.skip(*_ADAPTER_KEYS, *_ADAPTER_KEYS_OF_PEFT)
        if is_4_bit:
            recipe.differs("load_in_4bit", "gacc quantises only under LoRA")
        return
    if kind not in ("lora", "qlora"):
        recipe.differs("adapter", f"LoRA takes the place of {kind}")
    if folder := settings.text("lora_model_dir"):
        adapters.go_on_from(folder, "lora_model_dir", recipe)
        settings.skip(*_ADAPTER_KEYS, *_ADAPTER_KEYS_OF_PEFT)
    else:
        _new_adapter(settings, recipe)
    if is_4_bit:
        recipe.set("lora.quantize", "nf4")
    if is_4_bit and kind == "lora":
        recipe.differs("load_in_4bit", "the base is held in NF4, which Axolotl does only for adapter: qlora")
    adapters.lora_plus(settings, recipe)


def _new_adapter(settings: Settings, recipe: Recipe) -> None:
    if "lora_r" not in settings:
        raise settings.invalid("lora_r", "a whole number >= 1, since adapter is set")
    recipe.carry(settings.count, "lora_r")
    recipe.carry(settings.number, "lora_alpha")
    adapters.dropout(settings, recipe)
    recipe.carry(settings.flag, "peft_use_rslora")
    names = settings.names("lora_target_modules") + settings.names("lora_target_parameters")
    if settings.flag("lora_target_linear"):
        if outside := [name for name in names if "embed" in name or "lm_head" in name]:
            recipe.differs("lora_target_modules", f"{' and '.join(outside)}, outside the blocks, get no adapter")
    elif names:
        adapters.targets(names, "lora_target_modules", recipe)
    else:
        recipe.differs("lora_target_modules", "it is not set, and gacc adapts every linear layer")
    recipe.carry(settings.names, "lora_modules_to_save")


def _precision(settings: Settings, recipe: Recipe) -> None:
    is_auto = settings.get("bf16") == "auto"
    is_fp16 = any([settings.flag("fp16"), settings.flag("float16")])
    if settings.flag("bfloat16") or (settings.is_on("bf16") and not is_auto):
        recipe.set("precision", "bf16")
    elif is_fp16:
        recipe.set("precision", "fp16")
    elif not is_auto:
        recipe.set("precision", "fp32")


def _trackers(settings: Settings, recipe: Recipe) -> None:
    recipe.carry(settings.flag, "use_tensorboard")
    settings.skip("use_wandb", "wandb_name")
    project = settings.text("wandb_project")
    mode = settings.text("wandb_mode")
    if project and mode == "offline":
        recipe.differs("wandb_mode", "nothing is logged. Set log.wandb=PROJECT, and the variable WANDB_MODE=offline")
    elif project and mode != "disabled":
        recipe.carry(settings.text, "wandb_project", "wandb_name")


def _layout(settings: Settings, batch: Batch, recipe: Recipe) -> None:
    axes = ("tensor_parallel_size", "sequence_parallel_degree", "context_parallel_size", "expert_parallel_size")
    arguments.parallel(settings, recipe, *axes)
    recipe.carry(settings.is_on, "activation_offloading")
    batch.read(settings, "micro_batch_size", "gradient_accumulation_steps", "batch_size")
    shards = settings.count("dp_shard_size")
    replicas = settings.count("dp_replicate_size")
    if shards:
        batch.replicas = shards * (replicas or 1) * recipe.values.get("parallel.expert", 1)
    workers = settings.count("ray_num_workers")
    if settings.flag("use_ray") and batch.gpus is None:
        batch.gpus = workers
