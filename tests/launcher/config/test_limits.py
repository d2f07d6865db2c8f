"""Absurd values are refused before torch is imported, under a cap on memory and on processor time."""

import json
import sys

import pytest

from gacc.launcher.config.limits import check_yaml
from tests.cli import gacc, gacc_here

HEAD = "# @package _global_\n"
TASK = HEAD + "task:\n  _target_: a.B\n"
NINE = range(1, 10)
RECIPES = {
    "aliases": TASK + "  a0: &a0 [1]\n" + "".join(f"  a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in NINE),
    "references": TASK + "  a0: x\n" + "".join(f"  a{n}: '{f'${{task.a{n - 1}}}' * 9}'\n" for n in NINE),
    "relative": TASK + "  a0: x\n" + "".join(f"  a{n}: {[f'${{..a{n - 1}}}'] * 9}\n" for n in NINE),
    "circle": TASK + "  a: &a [*a]\n",
    "nested": TASK + f"  a: {'[' * 200}{']' * 200}\n",
    "chained": TASK + "  a0: &a0 [1]\n" + "".join(f"  a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 200)),
    "itself": HEAD + "defaults: [itself, _self_]\n",
    "ping": HEAD + "defaults: [pong]\n",
    "pong": HEAD + "defaults: [ping]\n",
    "long": TASK + "#" * 5_000_000,
}
ABSURD = {
    "batch.size=1e8": "<= 10000000",
    "accumulation.steps=1e9": "<= 1000000",
    "batch.size=auto accumulation.micro_batch=1e9": "the limit is 10,000,000",
    "batch.size=1e7 accumulation.micro_batch=1 launch.nproc=1": "1,000,000 micro-batches",
    "model.layers=1e8": "<= 10000",
    "model.hidden=1e6": "<= 262144",
    "model.layers=1e4 model.hidden=1e5": "the limit is 1e+13",
    "launch.nproc=5000": "<= 1024",
    "train.epochs=1e308": "<= 1e12",
    "bucket.size_mb=1e308": "<= 1e12",
    "optimizer.lr=1e308": "<= 1e30",
    "data.workers=1e5": "<= 256",
    "data.seq_len=1e9": "<= 10000000",
    "data.vocab_size=1e12": "<= 10000000",
    "groups.reduce=1e6": "<= 256",
    f"schedule.warmup_steps={10**400}": "below 2^63",
    f"task.a={'[' * 200}{']' * 200}": "more than 40 levels",
    f"task{'.a' * 200}=1": "more than 40 levels",
    "-m seed=range(1000000000)": "past 100,000 trials",
    "-m seed=range(1000) train.steps=range(1,1000)": "past 100,000 trials",
    "recipe=aliases": "aliases.yaml, line 9: more than 50,000",
    "recipe=circle": "circle.yaml, line 4: more than 50,000",
    "recipe=references": "with references filled in",
    "recipe=relative": "with references filled in",
    "recipe=nested": "nested.yaml, line 4: the config nests more than 40",
    "recipe=chained": "the config nests more than 40",
    "recipe=itself": "recipe/itself.yaml leads back",
    "recipe=ping": "recipe/ping.yaml, recipe/pong.yaml leads back",
    "recipe=long": "more than 4 MiB",
}
SCRIPT = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
from gacc.launcher.commands.main import main
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["train", "-cd", ".", *([] if "recipe" in line else ["recipe=bert"]), *line.split()])
    print(json.dumps([status, err.getvalue()]))
assert "torch" not in sys.modules
"""


def test_each_absurd_value_is_refused_with_its_limit(tmp_path):
    (tmp_path / "recipe").mkdir()
    for name, text in RECIPES.items():
        (tmp_path / f"recipe/{name}.yaml").write_text(text)
    done = gacc(*ABSURD, cwd=tmp_path, command=[sys.executable, "-c", SCRIPT])
    answers = dict(zip(ABSURD, map(json.loads, done.out.splitlines()), strict=False))
    assert {line: err for line, (status, err) in answers.items() if status != 2 or ABSURD[line] not in err} == {}
    assert done.status == 0 and not (tmp_path / "runs").exists(), done.err


def test_what_is_below_the_limits_passes(tmp_path):
    assert check_yaml(f"a: &a {'[' * 20}{']' * 20}\nb: [*a, *a]\nc: {list(range(5000))}", tmp_path) is None
    assert (
        gacc_here(
            "train", "recipe=bert", "batch.size=1e7", "model.hidden=16384", "model.layers=126", "-c", "job"
        ).status
        == 0
    )


@pytest.mark.parametrize("keys", [["model.hidden=200000"], ["model.hidden=65536", "model.layers=100"]])
def test_a_model_beyond_the_machines_memory_is_refused_before_it_is_built(tmp_path, keys):
    done = gacc_here("train", "recipe=gpt", "device=cpu", *keys, f"run.dir={tmp_path / 'run'}")
    assert done.status == 2 and "this machine has" in done.err and not (tmp_path / "run").exists()
