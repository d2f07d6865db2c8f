"""The models whose updates are counted, and the files from which gacc's own tasks build them."""

import json
import math
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from gacc.recipes.data.tokenizers import backends

RANKS, MICRO_BATCHES = 8, 2
TRAINED, SIGMA = 0.35, 0.6
"""The share of a conversation that is trained on, and the spread of log-normal lengths."""
TEMPLATE = "{% for x in messages %}{{ x.role[0] + x.content + '</s>' }}{% endfor %}{{ 'a' if add_generation_prompt }}"
_TASKS = {"masked": "bert.BertTask", "classify": "classify.classifier", "chat": "sft.sft"}
_TASKS |= {"gpt2": "gpt.GptTask", "llama": "llama.causal_lm"}


@dataclass(frozen=True)
class Model:
    family: Literal["bert", "gpt2", "llama"]
    objective: Literal["masked", "causal", "chat", "classify"]
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    length: int
    micro_batch: int
    mean_length: int | None = None
    """If set, lengths vary, and `length` is the most."""
    lora: int | None = None

    def tiny(self) -> "Model":
        """The same with two layers. Counting takes as long at any width."""
        return replace(self, layers=2)

    def settings(self) -> dict[str, Any]:
        """Its `config.json`, for both trainers. Only BERT has dropout, as in the shipped recipes."""
        common = {"model_type": self.family, "vocab_size": self.vocabulary, "tie_word_embeddings": True}
        if self.family == "gpt2":
            sizes = {"n_layer": self.layers, "n_embd": self.hidden, "n_head": self.heads, "n_positions": self.length}
            rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
            return common | sizes | rates | {"activation_function": "gelu_pytorch_tanh"}
        sizes = {"num_hidden_layers": self.layers, "hidden_size": self.hidden, "num_attention_heads": self.heads}
        sizes |= {"intermediate_size": self.ffn, "max_position_embeddings": max(self.length, 512)}
        return common | sizes | ({"num_key_value_heads": self.kv_heads} if self.family == "llama" else {})

    def write(self, folder: Path) -> dict[str, Any]:
        """Writes the settings and the text of two updates, with a token for each byte. Returns gacc's config."""
        size, draw = RANKS * MICRO_BATCHES * self.micro_batch, random.Random(0)

        def row(index: int) -> dict[str, Any]:
            length = self.length
            if self.mean_length:
                length = min(round(draw.lognormvariate(math.log(self.mean_length) - SIGMA**2 / 2, SIGMA)), length - 8)
            text = str(index).ljust(length, "x")[:length]  # Copies of a row would be held out together.
            if self.objective != "chat":
                return {"text": text, "label": index % 2}
            reply = "y" * (round(length * TRAINED) - 1)  # Its end token is trained too.
            return {"prompt": text[: round(length * (1 - TRAINED))], "completion": reply}

        (folder / "rows.jsonl").write_text("".join(json.dumps(row(index)) + "\n" for index in range(2 * size)))
        (folder / "config.json").write_text(json.dumps(self.settings()))
        data = {"path": str(folder / "rows.jsonl"), "cache_dir": str(folder), "tokenizer": "bytes"}
        if self.objective == "chat":
            (folder / "chat.jinja").write_text(TEMPLATE)
            tokenizer = backends.plain_bytes(special=False)
            tokenizer.add_special_tokens(["</s>"])
            tokenizer.save(str(folder / "bytes.json"))
            data |= {"chat_template": str(folder / "chat.jinja"), "tokenizer": str(folder / "bytes.json")}
        task = {"_target_": f"gacc.recipes.{_TASKS.get(self.objective) or _TASKS[self.family]}"}
        task |= {"model": {"pretrained": str(folder), "init": "random"}, "data": data | {"seq_len": self.length}}
        tree = {"task": task, "batch": {"size": size}, "accumulation": {"steps": MICRO_BATCHES}, "train": {"steps": 2}}
        return tree | {"lora": {"rank": self.lora}, "precision": "bf16", "ops": {"backend": "triton"}}


_LLAMA_1B = Model("llama", "causal", 16, 2048, 32, 8, 8192, 128256, length=2048, micro_batch=4)
_SFT = replace(_LLAMA_1B, objective="chat", micro_batch=8, mean_length=512)
_CLASSIFIER = Model("bert", "classify", 12, 768, 12, 12, 3072, 30522, length=128, micro_batch=16)
MODELS = {
    "bert_large": Model("bert", "masked", 24, 1024, 16, 16, 4096, 30522, length=128, micro_batch=64),
    "gpt2": Model("gpt2", "causal", 12, 768, 12, 12, 3072, 50257, length=1024, micro_batch=16),
    "llama_1b": _LLAMA_1B,
    "sft": _SFT,
    "sft_lora": replace(_SFT, lora=16),
    "classify": _CLASSIFIER,
    "classify_padded": replace(_CLASSIFIER, mean_length=48),
}
