"""The model card's text: the hub's YAML front matter, then Markdown in which a user's text is always code."""

import contextlib
import json
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from gacc.launcher.checkpoint import adapter
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.io import text
from gacc.launcher.io.export_files import BASE_CARD
from gacc.recipes.export.card import licence, names
from gacc.recipes.export.card.command import command, group_choice, recipes_with_task
from gacc.recipes.export.card.settings import HIDDEN, Settings

_PIPELINES = {
    "text-generation": r"CAUSAL_LM|ForCausalLM|LMHeadModel|ForConditionalGeneration",
    "fill-mask": r"ForMaskedLM|ForPreTraining",
    "text-classification": r"SEQ_CLS|ForSequenceClassification",
}
"""The hub's tags, by the names of classes and of `peft`'s task types."""
_SETTINGS = {
    "Objective": "task.objective",
    "Teacher": "task.teacher",
    "Batch size": "batch.size",
    "Sequence length": "data.seq_len",
    "Peak learning rate": "optimizer.lr",
    "Weight decay": "optimizer.weight_decay",
    "Gradient clipping": "clip.max_norm",
    "LoRA quantisation": "lora.quantize",
    "Seed": "seed",
}
_OF_AVERAGE = "eval_ema_"

Row = tuple[str, ...]


def model_card(manifest: Manifest, run: Path | None, export: Path, *, ema: bool, dtype: str | None) -> str:
    """The card for the files in `export`. `ema` and `dtype` are the flags that those were written with."""
    settings = Settings(manifest, run)
    is_adapter = (export / adapter.CONFIG).is_file()
    front_matter = yaml.safe_dump(_metadata(settings, export, is_adapter), sort_keys=False).strip()
    blocks = [
        f"---\n{front_matter}\n---",
        *_introduction(settings, export, is_adapter),
        *_data(settings, manifest),
        *_settings(settings, manifest),
        *_scores(manifest, ema, dtype),
        *_command(settings),
    ]
    return "\n\n".join(blocks) + "\n"


def _base(settings: Settings) -> str | None:
    """The value of `model.pretrained`, if its weights were read."""
    return settings.values.get("model.pretrained") if settings.values.get("model.init") == "pretrained" else None


def _metadata(settings: Settings, export: Path, is_adapter: bool) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    config = _json(export / (adapter.CONFIG if is_adapter else "config.json"))
    if base := _base(settings):
        repository = names.hub_model(base, settings.run)
        # An adapter that trained on another run's weights does not fit the model that those began as.
        if repository and (not is_adapter or config.get("base_model_name_or_path")):
            metadata["base_model"] = repository
            metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
        metadata |= licence.of_base(base, settings.run, export)
    if is_adapter or "model_type" in config:
        metadata["library_name"] = "peft" if is_adapter else "transformers"
    classes = str([config.get(key) for key in ("architectures", "task_type", "auto_mapping")])
    for tag, pattern in _PIPELINES.items():
        if re.search(pattern, classes):
            metadata["pipeline_tag"] = tag
    repositories = [names.hub_dataset(settings.values[key], settings.run) for key in _sources(settings, "path")]
    if any(repositories):
        metadata["datasets"] = list(dict.fromkeys(filter(None, repositories)))
    return metadata | {"tags": ["gacc"]}


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):  # A task's own export may hold anything, or nothing.
        return dict(json.loads(path.read_bytes()))
    return {}


def _introduction(settings: Settings, export: Path, is_adapter: bool) -> list[str]:
    base = _base(settings)
    kind = "LoRA adapter" if is_adapter else "model"
    title = f"# A {kind} trained with gacc"
    sentences = [f"This {kind} was trained with gacc, on the task {_code(settings.target)}."]
    if base is not None:
        name = _code(settings.shown("model.pretrained"))
        title = f"# A LoRA adapter for {name}" if is_adapter else f"# A fine-tune of {name}"
        if repository := names.hub_model(base, settings.run):
            sentences.append(f"Its base is [{name}](https://huggingface.co/{repository}).")
        else:
            sentences.append(f"Its base is the local model {name}.")
    elif settings.values.get("model.pretrained"):
        sentences.append(f"It has the architecture of {_code(settings.shown('model.pretrained'))}, not its weights.")
    for key in ("checkpoint.init_from", "checkpoint.branch_from"):
        if settings.values[key]:
            sentences.append(f"Training went on from the weights of an earlier run, {_code(settings.shown(key))}.")
    if (export / BASE_CARD).is_file():
        sentences.append(f"`{BASE_CARD}` is the card of the source model.")
    return [title, " ".join(sentences)]


def _sources(settings: Settings, name: str) -> list[str]:
    """The keys called `name` that are set, in `data` and in those sources of its mix that are read."""
    found = [key for key, value in settings.values.items() if value and re.fullmatch(rf"data\.(mix\..+\.)?{name}", key)]
    return [key for key in found if name != "path" or settings.values.get(key.removesuffix("path") + "weight", 1)]


def _in_mix(path_key: str, manifest: Manifest) -> str:
    """A source's size and its share of the updates' samples, as far as the checkpoint has them."""
    name = path_key.removeprefix("data.mix.").removesuffix(".path")
    mix = manifest.states.get("mix", {})
    weights = {source["name"]: source["weight"] for source in mix.get("sources", ())}
    if name not in weights:
        return ""
    size = f"{mix['sizes'][name]:,} samples, " if "sizes" in mix else ""
    return f" ({size}{100 * weights[name] / sum(weights.values()):.3g}% of the mix)"


def _data(settings: Settings, manifest: Manifest) -> list[str]:
    has_paths = "data.path" in settings.values
    trained = _sources(settings, "path")
    sources = [_code(settings.shown(key)) + _in_mix(key, manifest) for key in trained]
    unnamed = "gacc's demo text" if recipes_with_task(settings) else "The task's own"
    rows: list[Row] = [("Training", ", ".join(sources) or unnamed, _count(manifest.data))]

    if manifest.eval_data.get("samples", manifest.progress.scores):  # The first release did not count them.
        sources = [_code(settings.shown(key)) for key in _sources(settings, "eval_path")]
        if len(sources) < len(trained) and not settings.values["data.eval_path"]:
            sources.append("held out from the training data")
        rows.append(("Evaluation", ", ".join(sources) or unnamed, _count(manifest.eval_data)))
    blocks = ["## Data", _table(("Use", "Source", "Samples"), rows)]
    if has_paths:
        blocks.append("A sample is a conversation, a labelled row, or one sequence of plain text.")
    return blocks


def _count(identity: dict[str, Any]) -> str:
    samples = identity.get("samples")
    return f"{samples:,}" if isinstance(samples, int) else "Not counted"


def _settings(settings: Settings, manifest: Manifest) -> list[str]:
    progress = manifest.progress
    rows: list[Row] = [("Updates", f"{progress.step:,}"), ("Samples seen", f"{progress.trained:,}")]
    for group in ("optimizer", "schedule"):
        rows.append((group.title(), _code(group_choice(group, settings) or settings.shown(f"{group}._target_"))))
    for title, key in _SETTINGS.items():
        if settings.shown(key) not in (None, HIDDEN):
            rows.append((title, _code(settings.shown(key))))
    if manifest.lora is not None:
        kind = "rsLoRA" if manifest.lora.rslora else "LoRA"
        rows.append((kind, f"rank {manifest.lora.rank}, alpha {manifest.lora.alpha:g}"))
    return ["## Settings", _table(("Setting", "Value"), rows)]


def _scores(manifest: Manifest, ema: bool, dtype: str | None) -> list[str]:
    scores = {name: value for name, value in manifest.scores.items() if name.startswith(_OF_AVERAGE) == ema}
    weights = "the moving average of the weights" if ema else "the weights"
    opening = f"This export has {weights} after update {manifest.progress.step:,}"
    if not scores:
        return ["## Scores", f"{opening}, which were not evaluated."]
    rounding = f", before they were rounded to {dtype}" if dtype in ("bf16", "fp16") else ""
    rows = [(_code(name), text.number(value)) for name, value in scores.items()]
    return [
        "## Scores",
        f"{opening}. These are their scores on the evaluation data{rounding}.",
        _table(("Metric", "Value"), rows),
    ]


def _command(settings: Settings) -> list[str]:
    lines = command(settings)
    fence = _fence(lines, least=3)
    note = (
        f"This is the run's config as a command of gacc {version('gacc')}. Local paths are cut to their last part. "
        "Speed settings, logging and callbacks are left out."
    )
    if HIDDEN in lines:
        note += f" `{HIDDEN}` stands for a value that is not published."
    return ["## Training command", f"{fence}sh\n{lines}\n{fence}", note]


def _table(header: Row, rows: Iterable[Row]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _code(value: object) -> str:
    """Inline code, in which Markdown and HTML mean nothing."""
    content = text.one_line(value)
    fence = _fence(content, least=1)
    padding = " " if "`" in content else ""
    return f"{fence}{padding}{content}{padding}{fence}"


def _fence(content: str, least: int) -> str:
    longest = max(map(len, re.findall("`+", content)), default=0)
    return "`" * max(least, longest + 1)
