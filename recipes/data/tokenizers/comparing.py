"""Whether two tokenizers give the same ids."""

from collections.abc import Collection

from gacc.recipes.data.tokenizers.tokenizer import Tokenizer

_PROBE = "Don't split 1234567 or 3.14!\n\n\tif (x_y>=2) {  return 'naïve Ünïcode ﬁ' }  你好, мир. HelloWorld\r\n"
"""Text on which the usual ways of normalising and splitting differ."""


def first_difference(own: Tokenizer, other: Tokenizer, used: Collection[int]) -> str | None:
    """How `other` differs, or None. Added tokens count only if they are `used`: a family's models rename spare ones."""
    added = own.backend.get_added_tokens_decoder()
    theirs = {id: token for token, id in other.backend.get_vocab().items()}
    for id, token in sorted((id, token) for token, id in own.backend.get_vocab().items()):
        if theirs.get(id) != token and (id not in added or id in used):
            found = repr(theirs[id]) if id in theirs else "no token"
            return f"the id {id:,} is {found} there, and {token!r} here"
    if own.encode([_PROBE])[0].tolist() != other.encode([_PROBE])[0].tolist():
        return "it has the same tokens, and splits text in another way"
    return None
