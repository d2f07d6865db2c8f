"""From the `data` keys to samples. Tasks use `corpus.py`, the interface, and `corpora.py`, which makes each kind.

A path names a source (`sources/`), whose files are read as documents (`formats/`). Those are tokenised (`tokenizers/`,
`tokenised/`) once, into the cache (`cache/`). A share is held out (`holdout/`), and the rest becomes the samples of
`text/`, `chat/` or `labelled/`.
"""
