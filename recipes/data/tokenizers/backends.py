"""The tokenizers that gacc makes itself, from a vocabulary: WordPiece, byte-level BPE and plain bytes."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

BERT_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
END_OF_TEXT = "<|endoftext|>"


def wordpiece(vocabulary: dict[str, int], unknown: str = "[UNK]") -> Tokenizer:
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(lowercase=True)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def byte_level(model: models.BPE, by_words: bool = True) -> Tokenizer:
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=by_words)
    backend.decoder = decoders.ByteLevel()
    return backend


def with_bert_special(backend: Tokenizer) -> Tokenizer:
    backend.add_special_tokens(list(BERT_SPECIAL))
    frame_as_bert(backend, "[CLS]", "[SEP]")
    return backend


def frame_as_bert(backend: Tokenizer, cls: str, sep: str) -> None:
    """Makes the tokenizer put `cls` before a text and `sep` after it, and give a pair's second text the type 1."""
    backend.post_processor = processors.TemplateProcessing(
        single=f"{cls} $A {sep}",
        pair=f"{cls} $A {sep} $B:1 {sep}:1",
        special_tokens=[(token, backend.token_to_id(token)) for token in (cls, sep)],
    )


def plain_bytes(special: bool) -> Tokenizer:
    """A tokenizer in which byte N has the id N. With `special`, BERT's special tokens follow."""
    # The byte-level format spells a byte as itself if that is a visible character, else as one from U+0100 on.
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    vocabulary = {}
    for byte in range(256):
        code_point = byte if byte in visible else next(stand_ins)
        vocabulary[chr(code_point)] = byte
    backend = byte_level(models.BPE(vocabulary, []), by_words=False)
    return with_bert_special(backend) if special else backend


def is_bytes(backend: Tokenizer) -> bool:
    """Whether this is one of the two tokenizers that `plain_bytes` makes."""
    size = backend.get_vocab_size()
    if size not in (256, 256 + len(BERT_SPECIAL)):
        return False
    return bool(backend.to_str() == plain_bytes(special=size > 256).to_str())
