"""Weights that a task or a callback changes are those of the next update and checkpoint, or the run stops."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

from gacc.launcher.assembly.job import build_job
from gacc.launcher.checkpoint import directory
from gacc.launcher.errors import InputError
from gacc.launcher.training.run import Run
from tests import spies
from tests.launcher.checkpoint.runs import ALONE, go_each, rows
from tests.launcher.training import changing
from tests.launcher.training.changing import KEYS, WAYS, Regression, plain_loop
from tests.ranks import DEVICE, Result, configure, on_ranks, train_each
from tests.reference import assert_same_run, reference
from tests.toys import VOCABULARY, WIDTH, Awkward, Deferring

slow = pytest.mark.slow


def weights(folder):
    reader = directory.open_path(folder, "", ALONE)
    return {name: reader.whole(name).float() for name in reader.manifest.tensors}


def changer(way, **more):
    return {"callbacks.change": {"_target_": f"{changing.__name__}.Changer", "way": way.__name__, **more}}


def assert_plain_through_a_resume(folder, ranks, layout, runs):
    """Each run makes two updates, is saved, and is resumed for two more."""
    halves = [(folder / name, keys | layout | {"train.steps": n}) for name, keys in runs.items() for n in (2, 4)]
    assert [str(each) for each in go_each(ranks, halves) if isinstance(each, Exception)] == []
    tolerance = 0.03 if layout.get("precision") == "bf16" else 1e-5
    for name, keys in runs.items():
        losses, _, state = plain_loop(keys)
        found = [row["loss"] for row in rows(folder / name) if row["kind"] == "train"]
        assert found == pytest.approx(losses, rel=tolerance), name
        torch.testing.assert_close(
            weights(folder / name), dict(state), rtol=0, atol=tolerance / 2, msg=lambda text, name=name: name + text
        )


LAYOUTS = [
    pytest.param(
        ranks,
        {"sharding.stage": stage, "precision": precision},
        id=f"{ranks}-{stage}-{precision}",
        marks=() if stage == 3 else slow,
    )
    for ranks, stage, precision in ((1, 0, "bf16"), (2, 0, "fp32"), (2, 1, "bf16"), (2, 2, "fp32"), (2, 3, "bf16"))
]


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_a_callbacks_changes_match_a_plain_loop(tmp_path, ranks, layout):
    assert_plain_through_a_resume(tmp_path, ranks, layout, {way.__name__: KEYS | changer(way) for way in WAYS})


IN_THE_LOSS = [way for way in WAYS if way is not changing.swapped_for_an_update]


@slow
@pytest.mark.parametrize(
    ("task", "ranks", "stage", "precision"),
    [
        ("Regression", 1, 0, "fp32"),
        ("MetaRegression", 2, 0, "bf16"),
        ("MetaRegression", 2, 1, "fp32"),
        ("Regression", 2, 2, "bf16"),
        ("MetaRegression", 2, 3, "fp32"),
    ],
)
def test_a_tasks_changes_match_a_plain_loop(tmp_path, task, ranks, stage, precision):
    keys = KEYS | {"task._target_": f"{changing.__name__}.{task}"}
    runs = {way.__name__: keys | {"task.way": way.__name__} for way in IN_THE_LOSS}
    assert_plain_through_a_resume(tmp_path, ranks, {"sharding.stage": stage, "precision": precision}, runs)


@slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"sharding.stage": 3, "precision": "bf16", "sharding.keep_gathered": "update", "accumulation.steps": 2}),
        (4, {"sharding.stage": 3, "sharding.group_size": 2, "activation_checkpointing": True}),
        (2, {"sharding.stage": 1, "precision": "bf16", "ema.decay": 0.5, "eval.every": 1}),
    ],
    ids=str,
)
def test_so_do_changes_inside_run_call_on_other_layouts(tmp_path, ranks, layout):
    runs = {way.__name__: KEYS | changer(way, through_call=True) for way in WAYS}
    assert_plain_through_a_resume(tmp_path, ranks, layout, runs)


def test_clips_clamp_in_the_loss_is_kept_in_bf16(tmp_path):
    runs = {"clamp": KEYS | {"task.way": "through_data"}}
    assert_plain_through_a_resume(tmp_path, 2, {"precision": "bf16"}, runs)


class Hook:
    """Calls a function of this module with the run, in one hook, from a step on."""

    def __init__(self, does, step=2, hook="on_update"):
        self.kept = {}
        setattr(self, hook, lambda run, *_: globals()[does](run, self.kept) if run.step >= step else None)


def hook(does, **more):
    return {"callbacks.hook": {"_target_": f"{__name__}.Hook", "does": does.__name__, **more}}


def read_on_one_rank(run, kept):
    if run.rank == 0:
        assert all(x.isfinite().all() for x in run.model.state_dict().values())
    run.call(lambda model: model(torch.ones(1, changing.WIDTH, device=model.logit_scale.device)))


@pytest.mark.parametrize("stage", [1, 3])
def test_what_changes_no_value_leaves_the_masters_their_precision(stage):
    keys = KEYS | {"precision": "bf16", "sharding.stage": stage, "task._target_": f"{changing.__name__}.MetaRegression"}
    ways = [changer(changing.cloned), {"task.way": "swapped_and_restored"}, hook(read_on_one_rank)]
    plain, *others = train_each(2, [keys, *(keys | way for way in ways)])
    for other in others:
        torch.testing.assert_close(other.weights, plain.weights, rtol=0, atol=0)


def write_through_a_kept_alias(run, kept):
    kept.setdefault("alias", run.model.student[0].weight.data).mul_(0.5)


def test_a_write_through_an_alias_from_an_earlier_hook_is_kept(tmp_path):
    runs = {"alias": KEYS | hook(write_through_a_kept_alias, step=1)}
    assert_plain_through_a_resume(tmp_path, 2, {"precision": "bf16"}, runs)


def zero_the_scale(run, kept):
    run.model.logit_scale.data.zero_()


def test_a_change_after_the_last_evaluation_is_saved(tmp_path):
    go_each(2, [(tmp_path, KEYS | hook(zero_the_scale, hook="on_eval") | {"precision": "bf16"})])
    assert weights(tmp_path)["logit_scale"] == 0


class Thaw:
    def on_start(self, run):
        run.model.student[0].requires_grad_(run.step >= 3)

    def on_update(self, run, row):
        self.on_start(run)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_layer_that_model_left_trainable_may_be_frozen_and_unfrozen(tmp_path, stage):
    runs = {"thaw": KEYS | {"callbacks.thaw": {"_target_": f"{__name__}.Thaw"}}}
    assert_plain_through_a_resume(tmp_path, 2, {"sharding.stage": stage}, runs)


def unfreeze(run, kept):
    run.model.teacher[1].requires_grad_(True)


def add_a_layer(run, kept):
    run.model.teacher[2] = nn.Linear(changing.WIDTH, changing.WIDTH).to(run.model.logit_scale.device)


def replace_a_parameter(run, kept):
    run.model.student[0].bias = nn.Parameter(torch.zeros(changing.WIDTH))


def load_by_assigning(run, kept):
    run.model.load_state_dict({name: x.clone() for name, x in run.model.state_dict().items()}, assign=True)


def prune_a_layer(run, kept):
    prune.l1_unstructured(run.model.student[2], "weight", 0.5)


def reshape(run, kept):
    run.model.student[1].bias.data = torch.zeros(1)


def change_on_one_rank(run, kept):
    if run.rank == 1:
        run.model.student[1].weight.data.zero_()


def change_by_rank(run, kept):
    run.model.teacher[0].bias.data.fill_(run.rank)


def change_the_base(run, kept):
    run.model.teacher[0].weight.data.mul_(2)


def change_an_adapted_layer(run, kept):
    run.model.student[0].weight.data.mul_(2)


def reorder_the_base(run, kept):
    weight = run.model.teacher[0].weight
    weight.data.copy_(weight.data.flip(0))


def replace_by_rank(run, kept):
    run.model.teacher[1] = nn.Linear(changing.WIDTH, changing.WIDTH).to(run.model.logit_scale.device)
    run.model.teacher[1].requires_grad_(False).bias.fill_(run.rank)


def keep_the_state_dict(run, kept):
    kept["state"] = run.model.student[1].state_dict()


SCRIPT_LEVEL = nn.Parameter(torch.ones(3))


class Outside(Regression):
    def __init__(self, where):
        super().__init__()
        self.where, self.calls, self.heads = where, 0, {"late": nn.Linear(1, 1)}

    def model(self):
        model = super().model()
        model.extra = [nn.Linear(1, 1)]
        return model

    def loss(self, model, batch):
        self.calls += 1
        used = {"script": SCRIPT_LEVEL, "list": model.extra[0].bias, "late": self.heads["late"].bias}[self.where]
        return super().loss(model, batch) + (used.sum() if self.where != "late" or self.calls > 2 else 0)


def outside(where):
    return {"task._target_": f"{__name__}.Outside", "task.where": where}


STOPS = [
    (hook(unfreeze), "teacher.1.weight gets a gradient and would never be updated", "from on_start"),
    (hook(add_a_layer), "teacher.2.weight gets a gradient and would never be updated", "model()"),
    (hook(replace_a_parameter), "replaced, renamed or removed student.0.bias", "copy_"),
    (hook(replace_a_parameter, step=4), "replaced, renamed or removed student.0.bias", "copy_"),
    (hook(load_by_assigning), "replaced, renamed or removed", "without assign=True"),
    (hook(prune_a_layer), "replaced, renamed or removed student.2.weight", "pruning"),
    (hook(reshape), "student.1.bias was given values of the shape (1,)", "model()"),
    (hook(change_on_one_rank), "changed student.1.weight, and rank 1 now has other values", "on every rank"),
    (hook(change_by_rank, step=4), "changed teacher.0.bias, and rank 1 now has other values", "on every rank"),
    (hook(change_the_base) | {"lora.rank": 2}, "changed teacher.0.weight. Under LoRA", "lora.also_train"),
    (hook(change_an_adapted_layer) | {"lora.rank": 2}, "changed student.0.weight. Under LoRA", "lora.also_train"),
    (hook(reorder_the_base) | {"lora.rank": 2}, "changed teacher.0.weight. Under LoRA", "lora.also_train"),
    (hook(replace_by_rank), "changed teacher.1.bias, and rank 1 now has other values", "on every rank"),
    (outside("script"), "A parameter of the shape (3,) gets a gradient", "requires_grad_(False)"),
    (outside("list"), "model.extra[0].bias gets a gradient", "nn.ModuleList"),
    (outside("late"), "task.heads['late'].bias gets a gradient", "Register it"),
]


@pytest.mark.parametrize(
    ("keys", "cause", "way_out", "stage"),
    [
        *((*stop, 1) for stop in STOPS),
        *(pytest.param(*stop, 3, marks=slow) for stop in STOPS),
        (hook(keep_the_state_dict), "keeps a view of student.1.", ".clone()", 3),
    ],
)
def test_what_the_engine_cannot_follow_stops_the_run_before_a_save(tmp_path, keys, cause, way_out, stage):
    (error,) = go_each(2, [(tmp_path, KEYS | keys | {"sharding.stage": stage})])
    assert isinstance(error, InputError) and cause in str(error) and way_out in str(error), error
    assert not list(tmp_path.glob("checkpoints/*"))


def change_and_broadcast(run, kept):
    values = run.model.student[1].weight.data
    if run.rank == 0:
        values.zero_()
    if torch.distributed.is_initialized():
        torch.distributed.broadcast(values, 0)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_change_that_one_rank_broadcasts_is_kept(tmp_path, stage):
    layout = {"precision": "bf16", "sharding.stage": stage}
    assert_plain_through_a_resume(tmp_path, 2, layout, {"sent": KEYS | hook(change_and_broadcast)})


def copy_out(run, kept):
    for place, p in enumerate(run.model.parameters()):
        kept.setdefault(place, torch.zeros_like(p)).data = p.data if place % 2 else p
        assert torch.equal(kept[place], p)


def write_through_numpy(run, kept):
    run.model.student[0].weight.detach().numpy()[0] = 1


def read_alone(run, kept):
    if run.rank == 0:
        run.model.student[1].weight.sum()


def wait_for_all(run, kept):
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


@pytest.mark.skipif(DEVICE != "cpu", reason="NumPy shares only a CPU's memory")
def test_stage_3_keeps_a_write_through_numpy_and_serves_one_rank_before_the_next_callback(tmp_path):
    functions = copy_out, write_through_numpy, read_alone, wait_for_all
    keys = {f"callbacks.{does.__name__}": hook(does)["callbacks.hook"] for does in functions}
    assert_plain_through_a_resume(tmp_path, 2, {"sharding.stage": 3}, {"all": KEYS | keys})


def clamp_all(run, kept):
    for p in run.model.parameters():
        p.data.clamp_(-0.2, 0.2)


def clamp_the_head(run, kept):
    if run.rank == 1:
        run.model.head.weight.data.clamp_(-0.2, 0.2)


def test_pipeline_stages_must_change_a_weight_that_they_share_alike(tmp_path):
    keys = {"optimizer": "sgd", "optimizer.lr": 0.1}
    (whole,) = train_each(1, [keys | hook(clamp_all)])
    (split,) = train_each(2, [keys | hook(clamp_all) | {"pipeline.stages": 2}])
    assert_same_run(split, whole)
    (error,) = go_each(2, [(tmp_path, keys | hook(clamp_the_head) | {"pipeline.stages": 2})])
    assert "changed embed.weight, and rank 1 now has other values" in str(error)


class Renormalised(Awkward):
    def model(self):
        model = super().model()
        model.embed = nn.Embedding(VOCABULARY, WIDTH, max_norm=1.0)
        return model


class MetaRenormalised(Deferring, Renormalised):
    pass


def test_an_embedding_with_max_norm_gives_the_whole_batchs_run():
    keys = {"task._target_": f"{__name__}.MetaRenormalised", "optimizer": "sgd", "optimizer.lr": 0.5, "batch.size": 2}
    (alone,) = train_each(1, [keys])
    assert alone.column("loss")[0] == pytest.approx(reference(keys).column("loss")[0])
    for result in train_each(2, [keys | {"sharding.stage": stage} for stage in (0, 1, 3)]):
        assert_same_run(result, alone)


def work_of_an_update(config, world):
    """The torch ops, the collectives and the hosts' exchanges of the third update."""
    ops = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.extend([] if func.is_view or func is torch.ops.aten.new_empty.default else [func.__name__])
            return func(*args, **(kwargs or {}))

    job = build_job(config, world)
    run, stream = Run(job, Result(), None), job.state.train.stream()
    with job.changes.following():
        run.attempt(stream)
        run.attempt(stream)
        calls = spies.collectives(job)
        with Listing():
            run.attempt(stream)
    job.state.engine.wait()
    return ops, [call[1:] for call in calls]


def works(_, world, configs):
    return [work_of_an_update(config, world) for config in configs]


def idle(run, kept):
    pass


def look(run, kept):
    assert all(p.data.dim() == p.detach().dim() for p in run.model.parameters())


def test_noticing_costs_no_device_work_and_a_change_costs_no_traffic_or_sync():
    keys = KEYS | {"precision": "bf16"}
    configs = [configure(keys | hook(does, step=0)) for does in (idle, look, clamp_all)]
    (idle_ops, _), (looking_ops, _), (changing_ops, _) = found = on_ranks(2, works, keys, configs)[0]
    assert sorted(looking_ops) == sorted(idle_ops) and not any(op.startswith("where") for op in idle_ops)
    assert changing_ops.count("_local_scalar_dense.default") == idle_ops.count("_local_scalar_dense.default")
    assert len({str(calls[: len(found[2][1])]) for _, calls in found}) == 1
