"""A misspelt optional method is pointed out, and a helper is not."""

import functools
import importlib.util
import inspect
from pathlib import Path

import pytest
from torch import nn

from gacc.launcher.task import abilities
from gacc.launcher.task.spelling import slips, task_slips, wanted_by
from gacc.recipes.bert import BertTask
from gacc.recipes.classify import classifier
from gacc.recipes.gpt import GptTask
from gacc.recipes.hf import HfTask
from gacc.recipes.llama import LlamaTask
from gacc.recipes.sft import sft
from tests.cli import gacc_forked, gacc_here
from tests.recipes import samples
from tests.recipes.sft import jobs
from tests.toys import Awkward

ROOT = Path(__file__).parents[3]
BYTES = {}, {"tokenizer": "bytes"}


def method(self, *arguments): ...


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("metric", method, "metrics"),
        ("initialize", method, "initialise"),
        ("initialize", staticmethod(method), "initialise"),
        ("flops_per_tokens", method, "flops_per_token"),
        ("finger_print", method, "fingerprint"),
        ("evalFingerprint", method, "eval_fingerprint"),
        ("lenght", method, "length"),
        ("colate", method, "collate"),
        ("preplexity", True, "perplexity"),
        ("preplexity", method, "perplexity"),
        ("keyed_dropouts", property(method), "keyed_dropout"),
    ],
)
def test_a_name_near_one_that_the_task_lacks_or_inherits(name, value, meant):
    for parent, arguments in ((Awkward, ()), (GptTask, BYTES)):
        (warning,) = task_slips(type("Mine", (parent,), {name: value})(*arguments))
        assert warning.startswith(f"The task has `{name}`, which nothing uses. Did you mean `{meant}`?")


def test_a_trait_that_the_constructor_sets():
    task = Awkward()
    task.preplexity = True
    assert "`perplexity`" in task_slips(task)[0]


def test_a_name_near_an_inherited_helper():
    class Mine(Awkward):
        def logit(self, model, batch): ...

    assert "Did you mean `logits`?" in task_slips(Mine())[0]


def test_arguments_that_do_not_fit():
    class Lacking(Awkward):
        def metrics(self, batch): ...

        def outline(self, samples, tokens=None): ...

    class Overriding(Awkward):
        def count(self): ...

        def weight(self, batch):
            return self.count(batch)

    (warning,) = task_slips(Lacking())
    assert warning.startswith("The task has `metrics(batch)`, and gacc looks for `metrics(model, batch)`.")
    assert "`count(batch)`" in task_slips(Overriding())[0]


def test_helpers_are_left_alone():
    class Helped(Awkward, nn.Module):
        lengths, exports = [1, 2], "folder"

        def __init__(self):
            nn.Module.__init__(self)
            self.encoder, self.prepared = nn.Linear(1, 1), 0

        def model(self):
            return super().model().apply(self.initialise)

        @functools.cached_property
        def sizes(self):
            return [self.block(width) for width in (1, 2)], Helped.stage(), lambda: self.metric

        def initialise(self, module): ...
        def block(self, width): ...
        def score(self, logits, batch): ...
        def metric(self, logits, labels): ...
        def encode(self, text): ...
        def predict(self, x): ...
        def forward(self, x): ...

        @staticmethod
        def stage(): ...

        @property
        def tokenizer(self): ...

        @property
        def vocabulary(self):
            raise AssertionError("the data is yet to be read")

    names = (
        "tokenize decode pad store load train_step evaluate get_metrics prepare_data generator expert states _metric"
    )
    assert task_slips(type("More", (Helped,), dict.fromkeys(names.split(), method))()) == []


def test_a_class_with_both_spellings_means_them_to_differ():
    assert task_slips(type("Mine", (Awkward,), {"metric": method, "metrics": method})()) == []


@pytest.mark.slow
def test_the_shipped_tasks_have_no_slips(tmp_path):
    samples.write_model(tmp_path / "bert", "bert")
    samples.write_model(tmp_path / "distilbert", "distilbert")
    jobs.write(tmp_path / "qwen3", "qwen3")
    jobs.write(tmp_path / "gemma", "gemma3_text")
    tasks = [kind(*BYTES) for kind in (BertTask, GptTask, LlamaTask)]
    presets = [(classifier, "bert"), (classifier, "distilbert"), (HfTask, "bert"), (sft, "qwen3"), (sft, "gemma")]
    tasks += [make({"pretrained": str(tmp_path / folder)}, {}) for make, folder in presets]
    assert [slip for task in tasks for slip in task_slips(task)] == []


@pytest.mark.slow
def test_the_examples_have_no_slips():
    kinds = []
    for path in (ROOT / "examples").glob("*/*.py"):
        if "def collate" in path.read_text():
            spec = importlib.util.spec_from_file_location(path.stem, path)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            kinds += [kind for kind in vars(module).values() if inspect.isclass(kind) and hasattr(kind, "collate")]
    assert len(kinds) >= 3
    assert [slip for kind in kinds for slip in task_slips(object.__new__(kind))] == []


def test_any_object_and_any_names():
    class Shape:
        def area(self, scale, unit="m"): ...
        def perimeter(self): ...

    class Mine:
        def area(self): ...
        def perimetre(self): ...

    misspelt, unfit = slips(Mine(), wanted_by(Shape), "The shape")
    assert misspelt.startswith("The shape has `perimetre`") and unfit.startswith("The shape has `area()`")
    assert "`area(scale)`" in unfit


def test_every_ability_is_listed():
    protocols = {
        kind for kind in vars(abilities).values() if inspect.isclass(kind) and abilities.Protocol in kind.__bases__
    }
    assert protocols == {*abilities.ABILITIES, abilities.Composed}


class Misspelt(Awkward):
    def metric(self, model, batch): ...


@pytest.mark.parametrize(
    "command", ["plan", *(pytest.param(each, marks=pytest.mark.slow) for each in ("train", "check"))]
)
def test_a_command_warns_once(command, tmp_path, caplog):
    words = [command, f"task._target_={__name__}.Misspelt", "device=cpu", "launch.nproc=2", "train.steps=1"]
    done = gacc_here(*words) if command == "plan" else gacc_forked(*words, "--config-dir", ROOT, cwd=tmp_path)
    assert done.status == 0, done.err
    assert (done.out + done.err + caplog.text).count("Did you mean `metrics`?") == 1
