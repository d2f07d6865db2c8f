"""Each objective beside its formula and beside TRL. `python -m tests.preferences` runs every layout with every one."""

import pytest

pytest.importorskip("peft")

from gacc.launcher.assembly.instantiate import make_task
from tests import families, preferences
from tests.launcher.checkpoint.runs import rows
from tests.ranks import configure, train_each
from tests.recipes.samples import write_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_each_objective_equals_its_formula_on_transformers(tmp_path):
    cases = [
        ("kto", "llama", "whole", "three ranks"),
        ("dpo", "llama", "LoRA", "tensor"),
        ("dpo", "mixture", "whole", "context"),
        ("dpo", "llama", "whole", "killed in a pipeline"),
        ("dpo", "mamba", "whole", "stage 3"),
        ("simpo", "llama", "whole", "padded"),
        ("orpo", "mixture", "whole", "expert"),
        ("kto", "llama", "whole", "lengthened in a pipeline"),
        ("distill", "llama", "whole", "pipeline"),
        ("distill", "llama", "LoRA", "stage 3"),
        ("distill", "gemma3", "whole", "two ranks"),
        ("distill text", "llama", "whole", "tensor"),
    ]
    gaps = preferences.compare(tmp_path, cases)
    assert {case: gap for case, gap in gaps.items() if not gap <= preferences.TOLERANCE} == {}
    assert max(row["kl"] for row in rows(tmp_path / "run-0")) > 0.01  # Else the reference point would not show.


def _trl_kto(config, model):
    import datasets
    import transformers
    from trl import KTOConfig, KTOTrainer

    from benchmarks.sft import trl_settings

    class OnIds(KTOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    size = config.batch.size
    samples = [(chat, label) for (chat,), label in make_task(config).dataset("train")]
    rows = [
        {
            "prompt_ids": chat.ids[: chat.prompt_length()].tolist(),
            "completion_ids": chat.trained_labels().tolist(),
            "KL_completion_ids": samples[index - index % size + (index - 1) % size][0].trained_labels().tolist(),
            "label": label,
        }
        for index, (chat, label) in enumerate(samples)
    ]
    settings = trl_settings(config, size) | {
        name: getattr(config.task, name) for name in ("beta", "desirable_weight", "undesirable_weight")
    }
    return OnIds(
        model,
        args=KTOConfig(config.model.pretrained, **settings | {"max_steps": 3}),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(config.model.pretrained),
    )


def test_dpo_and_kto_in_one_micro_batch_equal_trl(tmp_path):
    pytest.importorskip("trl")
    from benchmarks import dpo

    source = preferences.write(tmp_path, "llama")
    write_rows(source / "pairs.jsonl", [row | {"rejected": row["rejected"][:1]} for row in preferences.pairs(15)])
    write_rows(source / "replies.jsonl", preferences.replies(15))
    adamw = {"optimizer": "adamw", "optimizer.lr": 2e-3, "optimizer.weight_decay": 0.0, "model.pretrained": str(source)}
    runs = [preferences.keys_of(name, source) | adamw for name in ("dpo", "kto")]
    runs = [{key: value for key, value in keys.items() if key != "optimizer.momentum"} for keys in runs]
    trainers = [
        dpo.trl_trainer(configure(runs[0]), families.load(source), 1, beta=preferences.formulas.BETA),
        _trl_kto(configure(runs[1]), families.load(source)),
    ]
    for result, trainer in zip(train_each(1, runs), trainers, strict=True):
        assert result.column("loss") == pytest.approx(dpo.trl_losses(trainer), abs=1e-4)
        margins = [float(row["rewards/margins"]) for row in trainer.state.log_history if "loss" in row]
        assert result.column("reward_margin") == pytest.approx(margins, abs=1e-4)
    assert max(result.column("kl")) > 0.01
