"""Whether `AutoTokenizer` splits text on an export as it was split in training."""

from typing import Any

import tokenizers

from gacc.recipes.data.tokenizers.tokenizer import Tokenizer

PROBES = (
    "A naïve Test,  of 12345 tokens: 1 22 333 4444,  7.50%  x86_64\t2024-01-31 ٣٤٥ ²½",
    " It's THEY'RE we'll I'M don’t (camelCaseWords) snake_case?!... a/b\\c $9 <tag> --> ...\n",  # noqa: RUF001
    "  two\n\nlines \n \r\n\tdef f():\n        return  ",
    "\nCafé cafe\u0301 İß ﬁn Ｆｕｌｌ \u00a0\u200b\u3000\x07 ▁mark",  # noqa: RUF001
    "文字とかな。한국어 Привет नमस्ते สวัสดี مرحبا 👩\u200d🚀🙂",
    "a",
    " ",
)
"""Texts on which the usual normalizers and pre-tokenizers differ."""
_SAMPLED_TOKENS = 512


def agrees(tokenizer: Tokenizer, theirs: Any) -> bool:
    """Whether `theirs`, a tokenizer of `transformers`, gives the same ids, alone and in pairs."""
    ours = tokenizer.backend
    if not hasattr(theirs, "backend_tokenizer"):
        return False
    # The pieces show a difference that this vocabulary's merges hide on these texts.
    if any(_pieces(ours, text) != _pieces(theirs.backend_tokenizer, text) for text in PROBES):
        return False
    ours.encode_special_tokens = theirs.split_special_tokens
    inputs: list[tuple[str, str | None]] = [(text, None) for text in probes(tokenizer)]
    inputs.append((PROBES[0], PROBES[1]))
    return all(theirs(text, pair, verbose=False).input_ids == ours.encode(text, pair).ids for text, pair in inputs)


def probes(tokenizer: Tokenizer) -> list[str]:
    """`PROBES`, a sample of the vocabulary, and the added tokens between words, spaces and line ends."""
    backend = tokenizer.backend
    stride = max(tokenizer.size // _SAMPLED_TOKENS, 1)
    sample = tokenizer.ordinary_ids[::stride].tolist()
    added = [token.content for _, token in sorted(backend.get_added_tokens_decoder().items())]
    sampled_added = added[:_SAMPLED_TOKENS] + added[-8:]  # A run's own come last.
    around = [f"{token}a{token} b {token}\nc\n{token}" for token in sampled_added]
    return [*PROBES, backend.decode(sample), " ".join(added), *around]


def _pieces(backend: tokenizers.Tokenizer, text: str) -> list[str]:
    """`text` as the normalizer and the pre-tokenizer leave it."""
    if backend.normalizer is not None:
        text = backend.normalizer.normalize_str(text)
    if backend.pre_tokenizer is None:
        return [text]
    return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
