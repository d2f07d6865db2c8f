"""Training a tokenizer on a bounded sample of the corpus. It comes out the same in every process."""

from collections.abc import Iterable

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from gacc.launcher.errors import InputError
from gacc.recipes.data.sources.progress import progress
from gacc.recipes.data.sources.source import Source
from gacc.recipes.data.tokenizers import backends, passages
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer

SMALLEST, LARGEST = 512, 30522
CHARACTERS_FOR_EACH_TOKEN = 512
MAX_SAMPLED_CHARACTERS = 16_000_000


def train(source: Source, causal: bool, vocab_size: int | None) -> Tokenizer:
    """Trains a tokenizer on `source`: byte-level BPE if `causal`, else WordPiece.

    With no `vocab_size` the vocabulary grows with the text, so that each token is seen often enough to be learnt.
    """
    texts, characters = sample(source)
    size = vocab_size or min(max(characters // CHARACTERS_FOR_EACH_TOKEN // SMALLEST, 1) * SMALLEST, LARGEST)
    tokenizer = Tokenizer(_bpe(texts, size) if causal else _wordpiece(texts, size))
    if tokenizer.size > (vocab_size or LARGEST):
        raise InputError(
            f"A vocabulary of {vocab_size or LARGEST:,} has no room for the alphabet of {source.name}. "
            f"Set data.vocab_size={tokenizer.size} or more."
        )
    return tokenizer


def sample(source: Source) -> tuple[list[str], int]:
    """Passages spread evenly over the source, and the number of characters in all of it."""
    sampled: list[str] = []
    every, length, characters = 1, 0, 0
    with progress(f"Sampling {source.name}", source.size) as advance:
        documents = (each for document in source.documents(advance) for each in document.texts())
        texts = (text for document in documents for text in passages.passages(document.parts))
        for number, text in enumerate(text for text in texts if not text.isspace()):
            characters += len(text)
            if number % every == 0:
                sampled.append(text[: passages.USUAL])
                length += len(sampled[-1])
            if length > MAX_SAMPLED_CHARACTERS:
                sampled, every = sampled[::2], 2 * every
                length = sum(map(len, sampled))
    return sampled, characters


def _bpe(texts: list[str], size: int) -> tokenizers.Tokenizer:
    backend = backends.byte_level(models.BPE())
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[backends.END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator((part for text in texts for part in text.split(backends.END_OF_TEXT)), trainer)
    return backend


def _wordpiece(texts: list[str], size: int) -> tokenizers.Tokenizer:
    # The trainer numbers the `##x` pieces in hash order, and breaks ties between merges by those
    # numbers. So find the alphabet first, and reserve its ids in sorted order.
    alphabet = _pieces({word for text in texts for word in text.split()}, 0, [])
    reserved = [*backends.BERT_SPECIAL, *sorted(alphabet)]
    return backends.with_bert_special(backends.wordpiece(_pieces(texts, max(size, len(reserved)), reserved)))


def _pieces(texts: Iterable[str], size: int, reserved: list[str]) -> dict[str, int]:
    backend = backends.wordpiece({})
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=reserved, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    vocabulary: dict[str, int] = backend.get_vocab(with_added_tokens=False)
    return vocabulary
