"""The page of model families, from what the `chat` style of `python -m tests.sweep` finds."""

import collections

import transformers

OPENING = """\
# Model families

`python -m tests.sweep --style chat --page docs/families.md` writes this page. It trains each causal type of
`transformers` {version} at a tiny size with `+recipe=sft` and LoRA. The first loss and both exports must agree to 1e-4
with `transformers` on one conversation at a time, and two pipeline stages must give the whole model's loss and
gradients. `gacc generate` and `eval.prompts` must write the merged export's greedy text. A large model may have other
layers than the tiny one of its type, so read the summary of your own run.

| column | meaning | types, of {trained} |
|---|---|---|
| packed | Conversations [share a row](transformers.md#packing), with no padding | {packed} |
| chunked loss | The logits never all exist at once | {chunked} |
| experts | Its experts run on [grouped products](experts.md), and take LoRA | {experts} |
| pipeline | It can be [split into stages](pipeline.md#models-from-transformers) | {pipeline} |
| adapter | `gacc export --adapter` loads in `peft`. Without it there is only the merged export | {adapter} |

| packed | chunked loss | experts | pipeline | adapter | `model_type` |
|---|---|---|---|---|---|
"""


def _names(kinds):
    return ", ".join(f"`{kind}`" for kind in sorted(kinds))


def _section(title, reasons):
    """`reasons` has a text for each type, which is empty for those that are left out."""
    kinds = collections.defaultdict(list)
    for kind, reason in reasons.items():
        if reason:
            kinds[reason[0].upper() + reason[1:].rstrip(".")].append(kind)
    rows = [f"| {reason} | {_names(own)} |\n" for reason, own in sorted(kinds.items())]
    return f"\n## {title}\n\n| reason | `model_type` |\n|---|---|\n{''.join(rows)}" if rows else ""


def page(results):
    """`results` has each type's verdict and findings."""
    trained = {kind: found for kind, (verdict, found) in results.items() if verdict == "trains"}
    kinds = collections.defaultdict(list)
    for kind, found in trained.items():
        gets = not found.why_padded, found.chunks, found.groups_experts
        kinds[*gets, not found.why_unsplit, not found.why_only_merged].append(kind)
    columns = ("packed", "chunked", "experts", "pipeline", "adapter")
    counts = {name: sum(len(own) for gets, own in kinds.items() if gets[at]) for at, name in enumerate(columns)}
    text = OPENING.format(version=transformers.__version__, trained=len(trained), **counts)
    for gets, own in sorted(kinds.items(), reverse=True):
        text += f"| {' | '.join('yes' if each else 'no' for each in gets)} | {_names(own)} |\n"
    text += _section("Why some are padded", {kind: found.why_padded for kind, found in trained.items()})
    text += _section("Why some have no pipeline", {kind: found.why_unsplit for kind, found in trained.items()})
    text += "\n## Generating\n\n"
    uncached = [kind for kind, found in trained.items() if not found.cached_rows]
    text += f"{len(trained) - len(uncached)} types [generate](generating.md) with a key-value cache. "
    text += f"These read the whole text again for each token: {_names(uncached)}.\n"
    text += "\n## Types that do not train\n"
    for verdict, words in ("refused", "gacc refuses, and says why"), ("not built", "The sweep cannot build"):
        text += f"\n{words}: {_names(kind for kind, (own, _) in results.items() if own == verdict)}.\n"
    return text
