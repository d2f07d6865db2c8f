"""Makes a run's corpus from its `data` keys. None of these functions reads text or fetches anything."""

from collections.abc import Callable
from pathlib import Path

from gacc.recipes.data import checks
from gacc.recipes.data.chat.corpus import ChatCorpus
from gacc.recipes.data.chat.preprocessor import ChatPreprocessor
from gacc.recipes.data.corpus import Corpus, Style
from gacc.recipes.data.labelled.corpus import LabelledCorpus
from gacc.recipes.data.labelled.labels.kinds import SINGLE_LABEL, LabelKind
from gacc.recipes.data.mix import MixedCorpus
from gacc.recipes.data.preferences.corpus import PairCorpus, VerdictCorpus
from gacc.recipes.data.preferences.forms import PairFields, VerdictFields
from gacc.recipes.data.preprocessor import Preprocessor
from gacc.recipes.data.single import SingleCorpus
from gacc.recipes.data.text.corpus import TextCorpus
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.settings import Data


def text_corpus(data: Data, style: Style, run_dir: Path | None = None, pretrained: str | None = None) -> Corpus:
    """Plain text for a masked or a causal language model."""
    checks.check_text_keys(data, style, pretrained)
    return _single_or_mixed(TextCorpus, Preprocessor(data, style, run_dir, pretrained))


def chat_corpus(data: Data, run_dir: Path | None, source: Pretrained, init_run: Path | None = None) -> Corpus:
    """Conversations for the model in `source`."""
    checks.check_chat_keys(data, source.name)
    return _single_or_mixed(ChatCorpus, ChatPreprocessor(data, run_dir, source, init_run=init_run))


def pair_corpus(data: Data, run_dir: Path | None, source: Pretrained, init_run: Path | None = None) -> Corpus:
    """Pairs of a chosen and a rejected reply."""
    checks.check_preference_keys(data, source.name, has_labels=False)
    return _single_or_mixed(PairCorpus, ChatPreprocessor(data, run_dir, source, PairFields, init_run))


def verdict_corpus(data: Data, run_dir: Path | None, source: Pretrained, init_run: Path | None = None) -> Corpus:
    """Single replies, each desirable or not."""
    checks.check_preference_keys(data, source.name, has_labels=True)
    return _single_or_mixed(VerdictCorpus, ChatPreprocessor(data, run_dir, source, VerdictFields, init_run))


def labelled_corpus(
    data: Data,
    label_kind: LabelKind = SINGLE_LABEL,
    run_dir: Path | None = None,
    pretrained: str | None = None,
    ordered: Callable[[list[str]], list[str]] = list,
) -> LabelledCorpus:
    """Labelled rows for a classifier, which cannot be mixed.

    `ordered` gives the labels in the order of the classifier that training starts from, if it has them.
    """
    checks.check_labelled_keys(data, pretrained)
    return LabelledCorpus(data, label_kind, run_dir, pretrained, ordered)


def _single_or_mixed(kind: type[SingleCorpus], preprocessor: Preprocessor) -> Corpus:
    if preprocessor.data.mix is None:
        return kind(preprocessor)
    return MixedCorpus(preprocessor, kind)
