"""An uncased WordPiece tokenizer that comes out the same in every process."""

import os
from collections.abc import Iterable

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
PAD, UNK, CLS, SEP, MASK = range(len(SPECIAL))

SMALLEST, LARGEST = 512, 30522
CHARACTERS_FOR_EACH_TOKEN = 512
MOST_TRAINING_CHARACTERS = 16_000_000


def train(passages: list[str]) -> Tokenizer:
    """The vocabulary grows with the text, so that each token is seen often enough to be learnt."""
    # Ranks share the cores, and loader workers fork from this process.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    characters = sum(map(len, passages))
    size = min(max(characters // CHARACTERS_FOR_EACH_TOKEN // SMALLEST, 1) * SMALLEST, LARGEST)
    sample = passages[:: 1 + characters // MOST_TRAINING_CHARACTERS]
    # The trainer numbers the `##x` pieces in hash order, and breaks ties between merges by those
    # numbers. So find the alphabet first, and reserve its ids in sorted order.
    alphabet = _vocabulary({word for passage in sample for word in passage.split()}, 0, [])
    reserved = [*SPECIAL, *sorted(alphabet)]
    return _tokenizer(_vocabulary(sample, max(size, len(reserved)), reserved))


def _vocabulary(texts: Iterable[str], size: int, reserved: list[str]) -> dict[str, int]:
    tokenizer = _tokenizer({})
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    vocabulary: dict[str, int] = tokenizer.get_vocab(with_added_tokens=False)
    return vocabulary


def _tokenizer(vocabulary: dict[str, int]) -> Tokenizer:
    """It has no added tokens, so a literal `[MASK]` in the text is only text."""
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=SPECIAL[UNK]))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer
