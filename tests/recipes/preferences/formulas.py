"""Each objective's formula on `transformers`, one conversation at a time."""

import copy
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers

from tests import families
from tests.recipes.sft import jobs

BETA, GAMMA, WEIGHTS, TEMPERATURE, HARD_WEIGHT = 0.5, 0.3, {True: 2.0, False: 0.5}, 2.0, 0.3
TEXT_LENGTH = 24


def sequence(tokenizer, messages, prompt_turns):
    """A conversation's ids up to its last end of turn, and which are trained: the replies after the prompt."""

    def ids(end, prompts=False):
        return tokenizer.apply_chat_template(messages[:end], add_generation_prompt=prompts)["input_ids"]

    tokens = torch.tensor(ids(len(messages))[:-1])
    trained = torch.zeros(len(tokens), dtype=torch.bool)
    for turn in range(prompt_turns, len(messages), 2):
        trained[len(ids(turn, True)) : len(ids(turn + 1)) - 1] = True
    return tokens, trained


def logits_of(model, tokens, trained):
    return model(input_ids=tokens[None, :-1], use_cache=False).logits[0, trained[1:]].double()


def log_prob(model, tokens, trained):
    return -F.cross_entropy(logits_of(model, tokens, trained), tokens[trained], reduction="sum")


def _sides(tokenizer, row):
    return [sequence(tokenizer, row["prompt"] + row[side], len(row["prompt"])) for side in ("chosen", "rejected")]


def _pairwise(objective, models, rows):
    pairs = [_sides(models.tokenizer, row) for row in rows]
    s = torch.stack([torch.stack([log_prob(models.policy, *side) for side in pair]) for pair in pairs])
    lengths = torch.tensor([[int(trained.sum()) for _, trained in pair] for pair in pairs])
    m = s / lengths
    rewards = BETA * m
    if objective == "dpo":
        rewards = BETA * (s - torch.tensor([[log_prob(models.start, *side) for side in pair] for pair in pairs]))
    margins = rewards[:, 0] - rewards[:, 1]
    if objective == "orpo":
        odds = m - torch.log(1 - m.exp())
        loss = -s[:, 0].sum() / lengths[:, 0].sum() - BETA * F.logsigmoid(odds[:, 0] - odds[:, 1]).mean()
    else:
        loss = -F.logsigmoid(margins - GAMMA * (objective == "simpo")).mean()
    figures = {"reward_chosen": rewards[:, 0].mean(), "reward_rejected": rewards[:, 1].mean()}
    figures |= {"reward_margin": margins.mean(), "reward_accuracy": (margins > 0).double().mean()}
    return loss, figures, [side for pair in pairs for side in pair]


def _kto(models, rows):
    def ratio(prompt, reply):
        own = sequence(models.tokenizer, prompt + reply, len(prompt))
        return log_prob(models.policy, *own) - log_prob(models.start, *own)

    r = torch.stack([ratio(row["prompt"], row["completion"]) for row in rows])
    with torch.no_grad():
        mismatched = [ratio(row["prompt"], rows[place - 1]["completion"]) for place, row in enumerate(rows)]
    z = torch.stack(mismatched).mean().clamp(min=0)
    is_good = torch.tensor([row["label"] for row in rows])
    losses = torch.where(is_good, 1 - torch.sigmoid(BETA * (r - z)), 1 - torch.sigmoid(BETA * (z - r)))
    loss = (losses * torch.tensor([WEIGHTS[row["label"]] for row in rows])).mean()
    figures = {"reward_chosen": BETA * r[is_good].mean(), "reward_rejected": BETA * r[~is_good].mean(), "kl": z}
    return loss, figures, [sequence(models.tokenizer, x["prompt"] + x["completion"], len(x["prompt"])) for x in rows]


def _distilled(objective, models, rows):
    if objective == "distill text":
        sequences = [(tokens, torch.arange(len(tokens)) > 0) for tokens in rows]
    else:
        sequences = [sequence(models.tokenizer, row["messages"], 1) for row in rows]
    own, theirs = (torch.cat([logits_of(x, *each) for each in sequences]) for x in (models.policy, models.teacher))
    classes = min(own.size(1), theirs.size(1))
    log_q, log_p = (F.log_softmax(x[:, :classes] / TEMPERATURE, 1) for x in (own, theirs))
    pair = (log_p, log_q) if objective == "distill text" else (log_q, log_p)  # On text it is the reverse.
    divergence = F.kl_div(*pair, log_target=True, reduction="batchmean")
    hard = F.cross_entropy(own, torch.cat([tokens[trained] for tokens, trained in sequences]))
    return TEMPERATURE**2 * divergence + HARD_WEIGHT * hard, {}, sequences


def _of_update(objective, models, rows):
    if objective == "kto":
        return _kto(models, rows)
    return (_distilled if objective.startswith("distill") else _pairwise)(objective, models, rows)


def _balancing(model, sequences):
    """The model's own balancing loss on all of an update's conversations, each whole."""
    if not getattr(model.config, "output_router_logits", False):
        return 0.0
    ids = torch.nn.utils.rnn.pad_sequence([tokens[:-1] for tokens, _ in sequences], batch_first=True)
    mask = torch.arange(ids.size(1)) < torch.tensor([len(tokens) - 1 for tokens, _ in sequences])[:, None]
    return model.config.router_aux_loss_coef * model(input_ids=ids, attention_mask=mask, use_cache=False).aux_loss


def run(objective, source, rows, held_out, teacher=None, first_adapter=None):
    """The rows that a run would log, and its merged weights."""
    import peft

    policy = families.load(source).eval()
    if first_adapter:
        policy = peft.PeftModel.from_pretrained(policy, first_adapter, is_trainable=True).eval()
    models = SimpleNamespace(
        policy=policy,
        start=copy.deepcopy(policy).requires_grad_(False),
        teacher=teacher and teacher.eval().requires_grad_(False),
        tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(source / "words"),
    )
    optimizer = torch.optim.SGD([p for p in policy.parameters() if p.requires_grad], jobs.LR, jobs.MOMENTUM)
    logged = []
    for step in range(jobs.STEPS):
        optimizer.zero_grad()
        loss, figures, sequences = _of_update(objective, models, rows[step * jobs.SIZE : (step + 1) * jobs.SIZE])
        loss = loss + _balancing(policy, sequences)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        logged.append({"loss": loss, "grad_norm": norm, **figures})
    with torch.no_grad():
        loss, figures, _ = _of_update(objective, models, held_out)
    logged.append({"eval_loss": loss, **figures})
    numbers = [{name: value.item() for name, value in row.items()} for row in logged]
    return SimpleNamespace(rows=numbers, weights=(policy.merge_and_unload() if first_adapter else policy).state_dict())
