"""A shipped recipe's warm-up fits the run, and its length the model. The user's own are never cut."""

import json
from pathlib import Path

import pytest

from gacc.launcher.assembly.instantiate import instantiate, make_task
from gacc.launcher.assembly.schedule import fit_schedule
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.source import SHIPPED
from gacc.launcher.errors import InputError
from tests.cli import gacc_forked, gacc_here, metrics
from tests.recipes.data.chat.styles import conversations
from tests.recipes.samples import reviews, write_model, write_rows, write_tokenizer
from tests.recipes.sft import jobs

TINY = ["+recipe=llama", "model.layers=1", "model.hidden=8", "model.heads=2", "model.ffn=8", "data.seq_len=8"]
TINY += ["batch.size=2", "data.path=text.txt"]


def compose(*overrides):
    composer = Composer()
    return composer.validate(composer.compose(overrides))


def rates_of(config, steps):
    schedule = instantiate(fit_schedule(config, steps).schedule, "schedule")
    return [schedule.rate(config.optimizer.lr, step, steps) for step in range(steps)]


def logged_rates(run):
    return [row["lr"] for row in metrics(Path(run)) if row["kind"] == "train"]


def train(*keys):
    done = gacc_here("train", *keys)
    assert done.status == 0, done.err
    return done.out


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("".join(f"{number} " for number in range(60)))
    return tmp_path


@pytest.mark.parametrize("name", sorted(path.stem for path in (SHIPPED / "recipe").glob("*.yaml")))
def test_every_recipes_rate_reaches_its_peak_and_decays(name):
    config = compose(f"recipe={name}")
    for steps in 3, 8, 11, 40:
        rates = rates_of(config, steps)
        assert max(rates) == pytest.approx(config.optimizer.lr) and rates[-1] < 0.9 * max(rates)
    assert fit_schedule(config, config.train.steps or 30).schedule == config.schedule


def test_a_recipes_warm_up_leaves_room_for_the_users_decay():
    config = compose("recipe=llama_135m", "train.steps=12", "schedule.decay_steps=10", "optimizer.lr=1")
    assert rates_of(config, 12) == pytest.approx([0.5, 1, *(n / 10 for n in range(10, 0, -1))])


@pytest.mark.parametrize(("schedule", "most"), [("constant", 10), ("cosine", 9), ("wsd", 8)])
def test_the_users_warm_up_is_kept_or_refused(schedule, most):
    keys = ["recipe=llama", f"schedule={schedule}", "train.steps=10"]
    assert fit_schedule(compose(*keys, f"schedule.warmup_steps={most}"), 10).schedule.warmup_steps == most
    with pytest.raises(InputError, match=f"warmup_steps={most + 1} does not fit .* Set it to {most} or fewer"):
        compose(*keys, f"schedule.warmup_steps={most + 1}")


def test_a_warm_up_is_the_users_even_if_it_is_the_recipes_number_and_is_refused_before_anything_is_written(folder):
    for command in ["train"], ["plan", "--read-data"]:
        refused = gacc_here(*command, *TINY, "train.epochs=1", "schedule.warmup_steps=30", "run.dir=run")
        assert refused.status == 2 and "schedule.warmup_steps=30 does not fit in the run's 10 updates" in refused.err
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_fitted_warm_up_is_kept_by_a_branch_and_by_a_longer_run(folder):
    train(*TINY, "train.steps=9", "checkpoint.every=2", "checkpoint.keep=null", "run.dir=run")
    first = logged_rates("run")
    assert first[:4] == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3, 1e-3]) and first[-1] < 2e-4
    train("checkpoint.branch_from=run/checkpoints/step-2", "run.dir=branch")
    assert logged_rates("branch") == first[2:]
    assert "Changed" not in train(*TINY, "train.steps=9", "checkpoint.every=2", "checkpoint.keep=null", "run.dir=run")
    train("run.dir=run", "train.steps=15")
    planned = rates_of(compose(*TINY, "schedule.warmup_steps=3"), 15)
    assert logged_rates("run") == first + planned[9:]
    refused = gacc_here("train", "run.dir=run", "train.steps=20", "schedule.warmup_steps=30")
    assert refused.status == 2 and "schedule.warmup_steps=30 does not fit" in refused.err


@pytest.mark.parametrize(
    ("keys", "mode"),
    [
        (["eval.metric=accuracy"], "max"),
        (["eval.metric=eval_mae"], "min"),
        (["eval.metric=eval_f1", "eval.mode=min"], "min"),
    ],
)
def test_the_best_score_follows_the_metrics_name_unless_the_user_says(keys, mode):
    assert compose("recipe=classify", *keys).eval.mode == mode


def write_roberta(folder):
    import transformers

    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.RobertaConfig(**sizes, vocab_size=30, max_position_embeddings=12).save_pretrained(folder)
    write_tokenizer(folder, "[CLS]", "[SEP]")


@pytest.mark.parametrize(
    ("recipe", "kind", "length"),
    [
        ("sft", "llama", 12),
        ("sft", "gpt2", 12),
        ("llama", "llama", 12),
        ("gpt", "gpt2", 12),
        ("bert", "bert", 12),
        ("hf", "distilbert", 12),
        ("hf", "roberta", 10),
        ("classify", "bert", 12),
        ("classify", "roberta", 10),
    ],
)
def test_a_recipes_length_follows_the_model_and_the_users_is_refused(tmp_path, recipe, kind, length):
    pytest.importorskip("transformers")
    write_roberta(tmp_path) if kind == "roberta" else write_model(tmp_path, kind, max_position_embeddings=12)
    keys = [f"recipe={recipe}", f"model.pretrained={tmp_path}"]
    keys += [f"data.path={write_rows(tmp_path / 'rows.jsonl', reviews(4, 0))}"]
    task = make_task(config := compose(*keys))
    assert task.data.seq_len == length and task.blank_model()
    with pytest.raises(InputError, match=f"data.seq_len={config.data.seq_len}, but .* positions"):
        make_task(compose(*keys, f"data.seq_len={config.data.seq_len}")).blank_model()


@pytest.mark.slow
def test_every_command_takes_the_same_length_and_warm_up(folder):
    pytest.importorskip("transformers")
    jobs.write(folder / "model", max_position_embeddings=512)
    keys = ["+recipe=sft", "model.pretrained=model", f"data.path={write_rows(folder / 'a.jsonl', conversations(40))}"]
    for out in train(*keys, "run.dir=run"), gacc_here("plan", *keys).out, gacc_here("plan", "run.dir=run").out:
        assert "above 512 tokens" in out and "2 update(s)" in out
    rates = logged_rates("run")
    assert len(rates) == 8 and rates[:3] == pytest.approx([1e-5, 2e-5, 2e-5]) and rates[-1] < 2e-6
    scored = json.loads(gacc_here("eval", "run.dir=run", "--json").out)
    assert scored["eval_loss"] == pytest.approx(metrics(Path("run"))[-1]["eval_loss"])
    assert gacc_here("export", "run", "out").status == 0
    assert "above 512 tokens" in train("run.dir=run", "train.epochs=4")
    for command in ["check"], ["tune", "--budget=20"]:
        done = gacc_forked(*command, *keys, cwd=folder)
        assert done.status == 0, done.out + done.err
    Path("frozen.yaml").write_text(Path("run/config.yaml").read_text())  # As a submitted job reads its config.
    train("--from", "frozen.yaml", "train.epochs=3", "run.dir=job")
    assert logged_rates("job") == rates
