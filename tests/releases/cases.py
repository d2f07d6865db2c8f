"""The runs that each release makes: every recipe that it shipped, and each of its examples."""

from dataclasses import dataclass

SAVED_STEP = 2
"""The update at which a run is left."""

_EVERY_RUN = f"""
    device=cpu ops.backend=torch batch.size=8 log.every=1 checkpoint.every={SAVED_STEP} checkpoint.keep=100
"""
SHORT = "train.steps=4 schedule.warmup_steps=1"
TINY = f"{SHORT} model.layers=2 model.hidden=32 model.heads=2 data.seq_len=16 data.path=text.txt"
_TEXT = f"{SHORT} data.seq_len=16 data.path=text.txt train.epochs=null"
_REVIEWS = "data.seq_len=16 data.path=reviews.jsonl train.epochs=1 schedule.warmup_steps=1"
_DOCUMENTS = "data.path=documents.jsonl data.mask_documents=true"
_CHATS = f"{SHORT} data.seq_len=512 data.path=chats.jsonl train.epochs=null"
_PHASE_2 = f"{TINY} data.tokenizer=bert checkpoint.init_from=../runs/bert_large_phase1/half"
_LORA = "lora.rank=2"


def _two_ranks(zero_stage):
    return f"launch.nproc=2 sharding.stage={zero_stage}"


@dataclass(frozen=True)
class Case:
    name: str
    recipe: str
    keys: str
    example: str | None = None
    """The folder of `examples/` that has the recipe."""

    @property
    def has_adapter(self):
        return "lora.rank" in self.keys

    def overrides(self):
        return [f"+recipe={self.recipe}", *_EVERY_RUN.split(), *self.keys.split()]


def _first_cases(dropout):
    """Those of both releases. `dropout` holds the keys for the models that have dropout."""
    return [
        Case("bert", "bert", f"{TINY} data.vocab_size=300 {_two_ranks(1)}"),
        Case("bert_base", "bert_base", f"{TINY} data.tokenizer=bert {dropout}"),
        Case("bert_large_phase1", "bert_large_phase1", f"{TINY} data.tokenizer=bert {dropout}"),
        Case("bert_large_phase2", "bert_large_phase2", f"{_PHASE_2} {dropout}"),
        Case("gpt", "gpt", f"{TINY} {_two_ranks(3)}"),
        Case("gpt2_124m", "gpt2_124m", f"{TINY} data.tokenizer=bytes launch.nproc=2 pipeline.stages=2"),
        Case("gpt-pretrained", "gpt", f"{_TEXT} model.pretrained=gpt2 data.tokenizer=null {dropout}"),
        Case("hf-causal", "hf", f"{_TEXT} model.pretrained=llama {dropout} {_two_ranks(2)}"),
        Case("hf-masked", "hf", f"{_TEXT} model.pretrained=distilbert {dropout}"),
        Case("classify-native", "classify", f"{_REVIEWS} model.pretrained=bert {dropout}"),
        Case("classify-hf", "classify", f"{_REVIEWS} model.pretrained=distilbert {dropout}"),
        Case("own_task", "spirals", f"train.steps=4 {_two_ranks(1)}", example="own_task"),
        Case("own_strategy", "own_strategies", f"train.steps=4 data.path=text.txt {dropout}", example="own_strategy"),
    ]


_ADDED_IN_92F0438 = [
    Case("llama", "llama", f"{TINY} model.kv_heads=1"),
    Case("llama_135m", "llama_135m", f"{TINY} model.kv_heads=1 model.ffn=48 data.tokenizer=llama {_DOCUMENTS}"),
    Case("llama-lora", "llama", f"{_TEXT} model.pretrained=llama data.tokenizer=null {_LORA}"),
    Case("sft-native", "sft", f"{_CHATS} model.pretrained=chat-llama {_two_ranks(2)}"),
    Case("sft-native-lora", "sft", f"{_CHATS} model.pretrained=chat-llama {_LORA} lora.dropout=0.1 {_two_ranks(3)}"),
    Case("sft-hf-lora", "sft", f"{_CHATS} model.pretrained=chat-gpt2 {_LORA}"),
    Case("classify-lora", "classify", f"{_REVIEWS} model.pretrained=bert {_LORA}"),
    Case("images", "shapes", "train.steps=4 eval.every=2", example="images"),
    Case("pairs", "pairs", "train.steps=4 task.pretrained=bert task.seq_len=16", example="pairs"),
]

RELEASES = {
    # This release drew its dropout masks from torch's generator, so only its losses without dropout can be matched.
    "ed3ea64": _first_cases(dropout="model.dropout=0"),
    "92f0438": _first_cases(dropout="") + _ADDED_IN_92F0438,
}
