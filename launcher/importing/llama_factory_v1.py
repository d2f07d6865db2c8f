"""The config of LLaMA-Factory's `v1` trainer, which has other keys and defaults, and no `TrainingArguments`."""

from pathlib import Path

from gacc.launcher.config import source
from gacc.launcher.importing import adapters, arguments, datasets
from gacc.launcher.importing.batch import Batch
from gacc.launcher.importing.datasets import Dataset
from gacc.launcher.importing.recipe import Recipe
from gacc.launcher.importing.settings import Settings

_SPELLING = {"model_name_or_path": "model", "gradient_checkpointing": "enable_activation_checkpointing"}
_DEFAULTS = arguments.DEFAULTS | {
    "learning_rate": 1e-4,
    "weight_decay": 0.01,
    "lr_scheduler_type": "constant",
    "cutoff_len": 2048,
    "template": "qwen3_nothink",
    "bf16": True,
    "model_class": "llm",
    "batching_strategy": "normal",
}


def convert(settings: Settings, batch: Batch, recipe: Recipe) -> None:
    settings.spelling = _SPELLING
    settings.defaults = _DEFAULTS
    if settings.text("model_class") != "llm":
        raise settings.invalid("model_class", "llm")
    recipe.base = "sft"
    recipe.carry(settings.text, "model_name_or_path")
    datasets.write(_datasets(settings), "train_dataset", recipe)
    recipe.set("data.holdout", 0)
    recipe.carry(settings.count, "cutoff_len")
    datasets.own_template(str(settings.text("template")), "template", recipe)
    _adapter(settings, recipe)
    arguments.convert(settings, recipe)
    recipe.set("precision", "bf16" if settings.flag("bf16") else "fp32")
    if "dynamic" in str(settings.text("batching_strategy")):
        recipe.differs("batching_strategy", "batch.size counts conversations, and not tokens")
    batch.read(settings, "micro_batch_size", "global_batch_size")

    layout = settings.section("dist_config")
    layout.skip("cp_mode")
    if layout.text("name") == "fsdp2":
        recipe.set("sharding.stage", 3)
    recipe.set("parallel.context", layout.count("cp_size"))
    settings.defaults = _DEFAULTS | {"deepspeed": layout.text("config_file")}  # Where the other configs name that file.


def _datasets(settings: Settings) -> list[Dataset]:
    """`train_dataset` is a dataset, or a YAML file that lists some."""
    name = settings.text("train_dataset")
    if name is None:
        return []
    found = datasets.locate(name, settings.path)
    if not name.endswith(".yaml"):
        return [Dataset(Path(name).stem, str(found) if found else datasets.on_hub(name, None, None))]
    tree = source.read(found or Path(name))
    entries = settings.adopt(Settings(tree, found or Path(name)))
    return [_dataset(key, entries.section(key)) for key in map(str, tree)]


def _dataset(name: str, entry: Settings) -> Dataset:
    entry.skip("converter")  # gacc tells the format from the fields.
    path = entry.text("path")
    if path is None:
        raise entry.invalid("path", "a file, or a dataset's hub name")
    if entry.text("source") == "local":
        return Dataset(name, str(datasets.locate(path, entry.path) or path))
    return Dataset(name, datasets.on_hub(path, None, entry.text("split")))


def _adapter(settings: Settings, recipe: Recipe) -> None:
    peft = settings.section("peft_config")
    peft.defaults = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.05, "target_modules": "all"}
    kind = peft.text("name")
    if kind != "lora":
        if kind:
            recipe.differs(peft.name("name"), f"gacc has no {kind}, so all the weights train")
        return
    recipe.set("lora.rank", peft.count("r"))
    recipe.carry(peft.number, "lora_alpha")
    adapters.dropout(peft, recipe)
    recipe.carry(peft.flag, "use_rslora")
    adapters.targets(peft.names("target_modules"), peft.name("target_modules"), recipe)
    recipe.carry(peft.names, "modules_to_save")
    quantisation = settings.section("quant_config")
    if quantisation.text("name"):
        adapters.quantise(quantisation.count("quantization_bit") or 4, quantisation.name("quantization_bit"), recipe)
