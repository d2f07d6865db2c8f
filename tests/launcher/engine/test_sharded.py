"""What stage 3 holds whole, and when."""

import pytest
import torch
from torch import nn

from gacc.launcher.engine.interface import is_sharded
from gacc.launcher.errors import InputError
from gacc.launcher.training.step import Step
from tests.launcher.training.test_parity import OPTIMIZERS
from tests.ranks import train, train_each
from tests.reference import assert_same_run, reference
from tests.toys import VOCABULARY, WIDTH, Awkward, Branches, Deferring


class Plain(Awkward):
    def __init__(self, tied):
        super().__init__()
        self.tied = tied

    def model(self):
        model = super().model()
        model.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        model.blocks[2].requires_grad_(False)
        del model.never
        if not self.tied:
            model.head = nn.Linear(WIDTH, VOCABULARY)
        return model


class DeferredPlain(Deferring, Plain):
    pass


def whole_at_each_block(job):
    """Which matrices have memory as each block runs, forward and backward, in the second update and after it."""
    model, seen = job.root.model, []
    matrices = {"embed": model.embed, "head": model.head, **dict(model.blocks.named_children())}

    def look(*_):
        seen.append({name for name, module in matrices.items() if module.weight.untyped_storage().nbytes()})

    def look_both_ways(block, inputs):
        look()
        inputs[0].register_hook(look)

    micro_batches = job.state.train[0, job.state.train.batch_size]
    Step(job).run(micro_batches, 0)
    hooks = [block.register_forward_pre_hook(look_both_ways) for block in model.blocks]
    Step(job).run(micro_batches, 1)
    look()
    for hook in hooks:
        hook.remove()
    with pytest.raises(InputError, match=r"(embed|head)\.weight is read outside a forward"):
        model.head.weight.sum()
    return seen[:6], seen[6:-1], seen[-1], all(is_sharded(module.weight) for module in matrices.values())


@pytest.mark.parametrize(("task", "tied", "overlap"), [("DeferredPlain", True, True), ("Plain", False, False)])
def test_only_the_block_in_use_and_the_next_are_whole(task, tied, overlap):
    keys = {"task._target_": f"{__name__}.{task}", "task.tied": tied, "sharding.overlap": overlap}
    forward, backward, after, sharded = train(
        2, keys | {"sharding.stage": 3, "sharding.embeddings": True}, whole_at_each_block
    ).seen
    following = [{str(number + 1)} for number in range(5)] + [{"embed", "head"}]
    kept = {"embed", "head"} if tied else set()
    assert forward == [{str(n)} | kept | (ahead if overlap else set()) for n, ahead in enumerate(following)]
    assert len(backward) == 6 and all(len(whole) <= 1 + overlap for whole in backward)
    assert not any({"embed", "head"} & whole for whole in backward[:-1])
    assert after == set() and sharded


class DeferredBranches(Deferring, Branches):
    def blocks(self, model):
        return list(model.blocks)


def test_a_meta_model_whose_weights_depend_on_the_data_is_stopped_unless_they_stay_whole():
    keys = OPTIMIZERS["sgd"] | {"task._target_": f"{__name__}.DeferredBranches", "task.left": [0, 1, 4, 5]}
    keys |= {"batch.size": 4, "sharding.stage": 3}
    assert "sharding.keep_whole" in train(2, keys, fails=True).error
    (result,) = train_each(2, [keys | {"sharding.keep_whole": ["fork.", "frok"]}])
    assert_same_run(result, reference(keys))
    assert any("sharding.keep_whole: 'frok' matches no parameter" in warning for warning in result.warnings)


def test_gradients_of_sharded_weights_are_written_directly():
    for direct in (True, False):
        keys = {"task._target_": f"{__name__}.DeferredPlain", "task.tied": True, "sharding.stage": 3}
        assert bool(train(2, keys | {"bucket.direct": direct, "train.steps": 1}, temporaries).seen) != direct


def temporaries(job):
    """The gradients that autograd makes itself."""
    made, model = [], job.root.model
    for weight in (model.embed.weight, model.blocks[0].weight):
        node = weight._post_accumulate_grad_hooks
        (key,), hook = node.keys(), next(iter(node.values()))
        node[key] = lambda p, hook=hook: (made.extend([p.grad.shape] if torch.is_tensor(p.grad) else []), hook(p))[1]
    return made
