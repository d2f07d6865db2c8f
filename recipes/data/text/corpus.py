"""From the `data` keys to samples of token ids. Tasks use only `Corpus`."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.checks import check_keys, check_kinds
from gacc.recipes.data.edition import CURRENT
from gacc.recipes.data.formats.rows import Fields
from gacc.recipes.data.holdout import copies
from gacc.recipes.data.holdout import selection as held_out
from gacc.recipes.data.holdout.spliced import Splice, Spliced, gaps
from gacc.recipes.data.run_assets import RunAssets
from gacc.recipes.data.sources.inputs import open_source
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.data.text.samples import ChainedRanges, Windows, hold_out
from gacc.recipes.data.text.samples import Tokens as Tokens
from gacc.recipes.data.tokenised.store import STARTS, Store
from gacc.recipes.data.tokenised.tokenising import Rules, rules_for, tokenise
from gacc.recipes.data.tokenised.tokenising import Style as Style
from gacc.recipes.data.tokenizers import backends, loading, training
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.settings import Data

log = logging.getLogger(__name__)


class Corpus:
    """A run's text, with its tokenizer and its train and eval samples.

    Nothing is read until it is needed: an export or a plan may have no text to read.
    """

    is_chat = False
    sample_name = "sequences of"
    """What the plan calls the samples, before their length."""

    def __init__(self, data: Data, style: Style, run_dir: Path | None = None, pretrained: str | None = None) -> None:
        """Checks the `data` keys against the task's style."""
        check_keys(data, style, pretrained, self.is_chat)
        self.data, self.style, self._pretrained = data, style, pretrained
        self._section, self._mix = "data", None if data.mix is None else data
        self._run_dir = run_dir and Path(run_dir)
        self._assets = None if run_dir is None else RunAssets(Path(run_dir), self._settings())
        self._edition = CURRENT if self._assets is None else self._assets.edition()
        self._whole_mix: Corpus | None = None
        """For a source of a mix, the corpus of that mix."""
        self._sources: dict[Split, Source] = {}
        self._stores: dict[Split, Store] = {}

    def _settings(self) -> dict[str, Any]:
        """What the run's assets are made from."""
        settings = {"pretrained": self._pretrained, **self.data.model_dump(include={"tokenizer", "vocab_size", "path"})}
        if self.data.mix is not None:
            settings["path"] = {name: source.path for name, source in self.data.mix.items() if source.weight}
        return settings

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._given_tokenizer or self._trained_tokenizer()
        if self._assets is not None:
            tokenizer = self._assets.kept_for(tokenizer)
        needed = {"mask": tokenizer.mask_id, "[CLS]": tokenizer.cls_id, "[SEP]": tokenizer.sep_id}
        if self.style == "masked" and (missing := [name for name, id in needed.items() if id is None]):
            raise InputError(
                f"The tokenizer {self._tokenizer_name()} has no {missing[0]} token, which a masked LM needs. "
                "Set data.tokenizer to an encoder's, such as google-bert/bert-base-uncased, or to bytes."
            )
        return tokenizer

    @cached_property
    def rules(self) -> Rules:
        is_made_here = self.data.tokenizer is None and self._pretrained is None
        return rules_for(self.tokenizer, self.style, is_made_here, self._edition)

    def vocab_size_hint(self) -> int:
        """The tokenizer's size without reading any text, so an upper bound if the tokenizer is yet to be trained."""
        known = self.__dict__.get("tokenizer") or self._given_tokenizer
        return known.size if known else self.data.vocab_size or training.LARGEST

    def dataset(self, split: Split) -> Sequence[Any] | None:
        """A split's sequences for a language model, or None if it has none.

        A masked one has `seq_len` ids, from [CLS] to [SEP]. A causal one has `seq_len` + 1, for inputs and targets.
        """
        windows = self.samples(split)
        if split == "train" and self._assets is not None:
            self._assets.save_tokenizer(self.tokenizer)
        return windows or None

    def samples(self, split: Split) -> Sequence[Any]:
        """A split's samples. Unlike `sequences`, it saves nothing in the run folder."""
        return self._windows(split)

    def workload(self) -> tuple[int, float] | None:
        return None

    def templates_in_use(self) -> dict[str, str]:
        return self.tokenizer.chat_templates if self.is_chat else {}

    def document_marks(self) -> tuple[int | None, int | None]:
        """The ids that open and that close a document, by which `data.mask_documents` tells them apart."""
        opening, closing = self.rules.opening[:1], self.rules.separator[-1:]
        if not (opening or closing):
            raise InputError(
                f"data.mask_documents needs a token that ends a document, and the tokenizer {self._tokenizer_name()} "
                "has none. Name another in data.tokenizer, or set that to null to train one."
            )
        return next(iter(opening), None), next(iter(closing), None)

    def stop_ids(self) -> list[int]:
        """The ids that end what a causal model learns to write."""
        return self.tokenizer.document_frame[1][-1:]

    def trained_ids(self) -> set[int]:
        """The ids that the training text holds."""
        counts = (corpus._tokens(split).counts for corpus, split in self._inputs() if split == "train")
        return {int(id) for each in counts for id in np.flatnonzero(each)}

    def new_ids(self) -> set[int]:
        """The ids of the tokens that gacc added to the tokenizer for this run."""
        return set()

    def prompt(self, text: str) -> list[int]:
        """The ids that a causal model continues `text` from."""
        ids, opening = self.tokenizer.encode([text], self.rules.literal)[0].tolist(), list(self.rules.opening)
        if not (ids := ids if ids[: len(opening)] == opening else opening + ids):
            raise InputError(f"eval.prompts: {text!r} has no tokens. Write some text.")
        return list(ids)

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """The text that `new` adds. Decoded alone, it could lose its first space."""
        before, whole, alone = self.tokenizer.backend.decode_batch([prompt, prompt + new, new], False)
        return str(whole[len(before) :] if whole.startswith(before) else alone)

    def uses_ids_from(self, vocab_size: int) -> bool:
        return self.tokenizer.size > vocab_size and self._largest_id() >= vocab_size

    def _largest_id(self) -> int:
        read = [id for corpus, split in self._inputs() for id in np.flatnonzero(corpus._tokens(split).counts)[-1:]]
        return int(max([0, *read, *self._added_ids()]))

    def _added_ids(self) -> list[int]:
        """The ids that a batch may hold beyond those of the text."""
        before, after = self._frame()
        return [*before, *after, self.tokenizer.mask_id or 0] if self.style == "masked" else []

    def require_ids_below(self, vocab_size: int) -> None:
        self._check_kinds()
        for files in self._token_files():
            files.require_ids_below(vocab_size, self._tokenizer_name())
        if self.uses_ids_from(vocab_size):
            largest = self._largest_id()
            raise InputError(
                f"The tokenizer {self._tokenizer_name()} gives the id {largest}, beyond the model's vocabulary of "
                f"{vocab_size:,}. Use the model's own tokenizer (data.tokenizer=null), or a larger model."
            )

    def fingerprint(self) -> str:
        """A digest of the training samples, whatever the files are called and however they were saved."""
        data, cut = self.data, [] if self._cut is None else [self._cut.digest]
        return cache.digest(self._tokens("train").digest, data.seq_len, data.stride, data.eval_path is None, *cut)[:16]

    def eval_fingerprint(self) -> str:
        return cache.digest(self._tokens("eval").digest, self.data.seq_len, self.data.eval_path is None)[:16]

    def frequency_loss(self) -> float | None:
        """The eval loss of guessing by frequency in training, with add-one smoothing. None with no eval data."""
        if self._token_files():  # They are not counted.
            return None
        seen, asked = self._counts()
        return float(-(asked * np.log((seen + 1) / (seen + 1).sum())).sum() / asked.sum()) if asked.any() else None

    def amount(self, unit: str = " tokens") -> str:
        """How many tokens and samples there are, for the plan."""
        tokens, samples = len(self._tokens("train").tokens), len(self.samples("train"))
        rules = "" if self._edition.number == CURRENT.number else ", by the rules of the gacc that began this run"
        return f"{tokens:,}{unit} in {samples:,} {self.sample_name} {self.data.seq_len}, and {self._held_out()}{rules}"

    def describe(self) -> dict[str, str]:
        lines = self._contents()
        lines["tokenizer"] = f"{self._tokenizer_name()}, with a vocabulary of {self.tokenizer.size:,}"
        if self.data.mask_documents:
            lines["documents"] = self._documents()
        return lines | self._answers()

    def _answers(self) -> dict[str, str]:
        """The plan's lines on what is predicted."""
        loss = self.frequency_loss()
        return {} if loss is None else {"baseline": f"guessing by token frequency gives eval_loss {loss:.4f}"}

    def _contents(self) -> dict[str, str]:
        text = self.data.path or "demo text (Python's documentation); set data.path to use your own"
        return {"text": text, **self._files_read(), "tokens": self.amount(unit="")}

    def _held_out(self) -> str:
        count, path = len(self.samples("eval")), self.data.eval_path
        if path:
            return f"{count:,} from {path}"
        if self._cut is None:
            return f"{count:,} held out"
        if not count:
            return "0 held out, since too few of its rows differ (data.eval_path gives some to evaluate on)"
        return f"{count:,} held out, with no copy in training"

    def _documents(self) -> str:
        for files in self._token_files():
            if not self._shows_marks(files):
                log.warning(
                    "%s shows no %s, so data.mask_documents takes it for one document.", files.name, self._shown_marks()
                )
        return f"a token attends only within its own, which {self._shown_marks()} marks"

    def _shown_marks(self) -> str:
        marks = {id for id in self.document_marks() if id is not None}
        return " or ".join(str(self.tokenizer.backend.id_to_token(id)) for id in sorted(marks))

    def _shows_marks(self, files: TokenFiles) -> bool:
        return any(files.counts[id : id + 1].any() for id in self.document_marks() if id is not None)

    def _require_marks(self) -> None:
        """Refuses to train with `data.mask_documents` on token files whose documents cannot be told apart."""
        files = self._source("train")
        if isinstance(files, TokenFiles) and not self._shows_marks(files):
            raise InputError(
                f"{files.name} shows no {self._shown_marks()}, so data.mask_documents cannot keep its documents apart. "
                "End each with that token, as Megatron's --append-eod does, or set data.mask_documents=false."
            )

    def _files_read(self) -> dict[str, str]:
        lines: dict[str, str] = {}
        for corpus, split in self._inputs():
            label = corpus._section.split(".")[2:] + ["eval"] * (split == "eval")
            lines |= {" ".join([*label, name]): line for name, line in corpus._source(split).describe().items()}
        return lines

    def _inputs(self) -> list[tuple["Corpus", Split]]:
        """Each split that has a path of its own, with the corpus that reads it."""
        return [(self, "train"), (self, "eval")] if self.data.eval_path else [(self, "train")]

    def _token_files(self) -> list[TokenFiles]:
        sources = (corpus._source(split) for corpus, split in self._inputs())
        return [source for source in sources if isinstance(source, TokenFiles)]

    def _kinds(self) -> set[str]:
        return {
            "tokens" if isinstance(corpus._source(split), TokenFiles) else "text" for corpus, split in self._inputs()
        }

    def _check_kinds(self) -> None:
        check_kinds(self.data, self._kinds(), self._section)

    def _training_text(self) -> Source:
        """What a tokenizer is trained on."""
        return self._source("train")

    @cached_property
    def _given_tokenizer(self) -> Tokenizer | None:
        if self._assets is not None and (saved := self._assets.tokenizer()):
            return saved
        return self.named_tokenizer()

    def named_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that `data.tokenizer` or `model.pretrained` names, read anew."""
        if self.data.tokenizer == "bytes":
            return Tokenizer(backends.plain_bytes(special=self.style != "causal"))
        if self.data.tokenizer is not None:
            return loading.load(self.data.tokenizer, "data.tokenizer", self._run_dir)
        return None if self._pretrained is None else loading.load(self._pretrained, "model.pretrained", self._run_dir)

    def _trained_tokenizer(self) -> Tokenizer:
        source, causal, size = self._training_text(), self.style == "causal", self.data.vocab_size
        name = f"tokenizers/{cache.digest(source.digest, causal, size)}"
        root = cache.folder(self.data.cache_dir)
        folder = cache.entry(root, name, lambda folder: training.train(source, causal, size).save(folder))
        return loading.load_saved(folder, "data.cache_dir")

    def _tokenizer_name(self) -> str:
        return self.data.tokenizer or self._pretrained or f"trained {'BPE' if self.style == 'causal' else 'WordPiece'}"

    def _source(self, split: Split) -> Source:
        split = split if self.data.eval_path else "train"
        if split not in self._sources:
            self._sources[split] = open_source(
                self.data, split, self._fields(), self._edition, self._section, self._mix
            )
        return self._sources[split]

    def _fields(self) -> Fields:
        return Fields(self.data.text_field, None, self.data.encoding, self._edition.is_first)

    def _store(self, split: Split) -> Store:
        split = split if self.data.eval_path else "train"
        if split not in self._stores:
            name, build = self._entry(self._source(split))
            self._stores[split] = Store(cache.entry(cache.folder(self.data.cache_dir), name, build))
        return self._stores[split]

    def _tokens(self, split: Split) -> Store | TokenFiles:
        source = self._source(split)
        return source if isinstance(source, TokenFiles) else self._store(split)

    def _entry(self, source: Source) -> tuple[str, Callable[[Path], None]]:
        """The name of a source's tokens in the cache, and what writes them."""
        name = f"tokens/{cache.digest(source.digest, self.tokenizer.digest, astuple(self.rules), STARTS)}"
        return name, partial(tokenise, source, self.tokenizer, self.rules)

    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids before and after a sample's text."""
        tokenizer = self.tokenizer
        if self.style == "masked":
            assert tokenizer.cls_id is not None and tokenizer.sep_id is not None
            return [tokenizer.cls_id], [tokenizer.sep_id]
        return [], []

    def _share(self, split: Split, rows: int) -> ChainedRanges:
        """A split's part of this many rows, where a row is a sample."""
        if self.data.eval_path and split == "eval":
            return ChainedRanges([range(rows)])
        if self._cut is None:
            return ChainedRanges([range(rows)] if self.data.eval_path else hold_out(rows, jitter=True)[split])
        if split == "eval":
            return ChainedRanges(held_out.as_ranges(self._choice.spans))
        return self._not_empty(ChainedRanges(held_out.training_rows(self._cut, rows)))

    def _find_documents(self) -> copies.Documents | None:
        """The training source's documents or rows, if copies among them are to be found."""
        if not self._edition.keeps_held_out_apart or (self.data.eval_path and self._whole_mix is None):
            return None
        tokens = self._tokens("train")
        if isinstance(tokens, TokenFiles):
            return copies.of_token_files(tokens, self.rules)
        return copies.of_store(tokens, *self._boundaries(tokens), cache.folder(self.data.cache_dir))

    def _boundaries(self, store: Store) -> tuple[copies.Places, Sequence[int]]:
        """Where each of a store's documents or rows starts, and the ids between two."""
        return store.starts(), self.rules.separator

    def _choose(self, documents: copies.Documents) -> held_out.Choice:
        return held_out.choose_text(documents, *self._packing())

    @cached_property
    def _choice(self) -> held_out.Choice:
        """What this source holds out."""
        documents = None if self.data.eval_path else self._find_documents()
        return held_out.NOTHING if documents is None else self._choose(documents)

    @cached_property
    def _marks(self) -> held_out.Marks:
        """What is held out of all that this corpus reads."""
        return self._choice.marks

    @cached_property
    def _cut(self) -> held_out.Cut | None:
        """What is kept out of training. None if no copies are found, so that `hold_out` alone divides the source."""
        documents = self._find_documents()
        if documents is None or (self._whole_mix is None and not len(documents.repeats)):
            return None
        return held_out.cut(documents, self._choice, (self._whole_mix or self)._marks, self.data.seq_len)

    def _not_empty(self, training: ChainedRanges) -> ChainedRanges:
        if not training:
            section = "each source of data.mix" if self._whole_mix else "data"
            raise InputError(
                f"{self._source('train').name} has nothing left to train on, once the copies of what is held out are "
                f"left out. Give it more, or give {section} an eval_path."
            )
        return training

    def _packing(self) -> tuple[int, int]:
        """The number of tokens that a sequence predicts, and of those before them that it only reads."""
        return (self.data.seq_len, 1) if self.style == "causal" else (self.data.seq_len - 2, 0)

    def _windows(self, split: Split) -> Windows:
        store, (step, lead), seq_len = self._tokens(split), self._packing(), self.data.seq_len
        if (length := len(store.tokens)) < step + lead:
            shorter = f", or set data.seq_len={length - lead + seq_len - step} or less" if length > lead else ""
            raise InputError(
                f"{self._source(split).name} is too short: it has {length:,} tokens, and one sequence of "
                f"data.seq_len={seq_len} needs {step + lead:,}. Use a longer text{shorter}."
            )
        stride = (self.data.stride or step) if split == "train" else step
        if split == "train" and self.data.mask_documents and self._edition.needs_document_marks:
            self._require_marks()
        is_given = split == "eval" and self.data.eval_path
        if is_given or self._cut is None:
            rows = (length - lead) // step
            spans = [range(rows)] if self.data.eval_path else hold_out(rows)[split]
            # A window stays inside its span of rows, so that none predicts a held-out token.
            starts = ChainedRanges([range(span.start * step, (span.stop - 1) * step + 1, stride) for span in spans])
            return Windows(store, starts, step + lead, *self._frame())
        if split == "eval":
            splice, starts = Splice(self._choice.spans), ChainedRanges([self._choice.starts])
        else:
            splice, starts = held_out.training_text(self._cut, length, step, lead, stride)
            self._not_empty(starts)
        return Windows(Spliced(store, splice), starts, step + lead, *self._frame())

    def _counts(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """How often each token is the answer, in training and in evaluation."""
        windows, (step, lead), train = self._windows("eval"), self._packing(), self._store("train")
        asked = np.zeros_like(train.counts)
        if self._cut is None:
            for starts in windows.starts.ranges:
                asked += self._store("eval").count(starts[0] + lead, starts[-1] + lead + step)
            return train.counts if self.data.eval_path else train.counts - asked, asked
        for start in windows.starts:
            np.add.at(asked, windows.store.tokens[start + lead : start + lead + step], 1)
        seen, length = train.counts.copy(), len(train.tokens)
        kept = gaps(np.concatenate([self._cut.removed, self._cut.holes]), length)
        for ids in train.blocks(gaps(kept, length).tolist()):
            np.subtract.at(seen, ids, 1)
        return seen, asked
