"""Training a tokenizer on a bounded sample of the corpus. It comes out the same in every process."""

from collections.abc import Iterable, Iterator
from itertools import chain

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from gacc.launcher.errors import InputError
from gacc.launcher.io.progress import progress
from gacc.recipes.data.formats.rows import Advance
from gacc.recipes.data.sources.source import Source
from gacc.recipes.data.tokenizers import backends, passages
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer

# The range of a vocabulary's size, unless `data.vocab_size` sets it.
SMALLEST = 512
LARGEST = 30522
CHARACTERS_FOR_EACH_TOKEN = 512
MAX_SAMPLED_CHARACTERS = 16_000_000


def train(source: Source, causal: bool, vocab_size: int | None) -> Tokenizer:
    """Trains a tokenizer on `source`: byte-level BPE if `causal`, else WordPiece.

    With no `vocab_size` the vocabulary grows with the text, so that each token is seen often enough to be learnt.
    """
    texts, characters = sample(source)
    size = vocab_size or _size_for(characters)
    backend = _bpe(texts, size) if causal else _wordpiece(texts, size)
    tokenizer = Tokenizer(backend)
    limit = vocab_size or LARGEST
    if tokenizer.size > limit:
        raise InputError(
            f"A vocabulary of {limit:,} has no room for the alphabet of {source.name}. "
            f"Set data.vocab_size={tokenizer.size} or more."
        )
    return tokenizer


def _size_for(characters: int) -> int:
    """The vocabulary size for a text of this length: a multiple of `SMALLEST`, or `LARGEST`."""
    tokens = characters // CHARACTERS_FOR_EACH_TOKEN
    rounded = tokens // SMALLEST * SMALLEST
    return min(max(rounded, SMALLEST), LARGEST)


def sample(source: Source) -> tuple[list[str], int]:
    """Passages spread evenly over the source, and the number of characters in all of it."""
    sampled: list[str] = []
    stride = 1
    sampled_characters = 0
    all_characters = 0
    with progress(f"Sampling {source.name}", source.size) as advance:
        for number, passage in enumerate(_passages_with_text(source, advance)):
            all_characters += len(passage)
            if number % stride == 0:
                sampled.append(passage[: passages.USUAL])
                sampled_characters += len(sampled[-1])
            if sampled_characters > MAX_SAMPLED_CHARACTERS:  # Halving the sample keeps it evenly spread.
                sampled = sampled[::2]
                stride *= 2
                sampled_characters = sum(map(len, sampled))
    return sampled, all_characters


def _passages_with_text(source: Source, advance: Advance) -> Iterator[str]:
    for document in source.documents(advance):
        for text in document.texts():
            for passage in passages.passages(text.parts):
                if not passage.isspace():
                    yield passage


def _bpe(texts: list[str], size: int) -> tokenizers.Tokenizer:
    backend = backends.byte_level(models.BPE())
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[backends.END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    documents = chain.from_iterable(text.split(backends.END_OF_TEXT) for text in texts)
    backend.train_from_iterator(documents, trainer)
    return backend


def _wordpiece(texts: list[str], size: int) -> tokenizers.Tokenizer:
    # The trainer numbers the `##x` pieces in hash order, and breaks ties between merges by those
    # numbers. So find the alphabet first, and reserve its ids in sorted order.
    words = set(chain.from_iterable(text.split() for text in texts))
    alphabet = _pieces(words, size=0, reserved=[])
    reserved = [*backends.BERT_SPECIAL, *sorted(alphabet)]
    vocabulary = _pieces(texts, max(size, len(reserved)), reserved)
    return backends.with_bert_special(backends.wordpiece(vocabulary))


def _pieces(texts: Iterable[str], size: int, reserved: list[str]) -> dict[str, int]:
    backend = backends.wordpiece({})
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=reserved, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    vocabulary: dict[str, int] = backend.get_vocab(with_added_tokens=False)
    return vocabulary
