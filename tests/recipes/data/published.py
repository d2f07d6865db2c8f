"""Tiny tokenizer folders with the files and the spelling that models on the hub have."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.recipes.data.corpora import saved

TEXT = "the film of  1984 was 12345 times as good,  2024 said: The Café is it\n"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"
_FLAGS = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False}


def _write(folder, backend, settings, special):
    listed = {
        str(id): {"content": token.content, **_FLAGS, "special": True}
        for id, token in backend.get_added_tokens_decoder().items()
    }
    settings = {"added_tokens_decoder": listed, "model_max_length": 64, "unset": None} | special | settings
    saved(folder, "tokenizer.json", backend.to_str(pretty=True))
    saved(folder, "tokenizer_config.json", json.dumps({k: x for k, x in settings.items() if x is not ...}, indent=1))
    saved(
        folder, "special_tokens_map.json", json.dumps({role: {"content": x, **_FLAGS} for role, x in special.items()})
    )
    return backend


def digits(folder, **settings):
    """As SmolLM2's: GPT-2's class, and a step that splits digits. Some merges span digits, so that it shows.

    A setting of `...` is left out.
    """
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    folder.mkdir(parents=True, exist_ok=True)
    backend.model.save(str(folder))
    special = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    return _write(folder, backend, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False} | settings, special)


def pieces(folder, prepends=False, first="<s>", scheme="first", **settings):
    """As Mistral's, or with `prepends` as Llama 2's. Only llama.cpp reads `tokenizer.model`, so any bytes stand in."""
    backend = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(special_tokens=tokens, show_progress=False))
    trained = json.loads(backend.to_str())
    backend = Tokenizer.from_str(json.dumps(trained | {"added_tokens": trained["added_tokens"][:3]}))
    if prepends:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None if prepends else pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    if first:
        backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    saved(folder, "tokenizer.model", b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02\xff")
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return _write(folder, backend, {"tokenizer_class": "LlamaTokenizer", "legacy": False} | settings, special)


def words(folder, lowercase=True, **settings):
    """As BERT's: no class and no special token is named."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "The", "cafe", "Café", "film"]
    backend = Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}, unk_token="[UNK]"))
    backend.add_special_tokens(tokens[:5])
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    saved(folder, "tokenizer.json", backend.to_str())
    saved(folder, "vocab.txt", "\n".join(tokens) + "\n")
    saved(folder, "tokenizer_config.json", json.dumps({"model_max_length": 64} | settings))
    return backend
