"""The masked-LM task. There is no next-sentence loss."""

from typing import Any

from gacc.recipes.backbones.bert.format import BERT
from gacc.recipes.backbones.bert.model import NORM_EPS, POSITIONS, Bert
from gacc.recipes.backbones.native_task import NativeTask
from gacc.recipes.backbones.shape import Shape, from_keys
from gacc.recipes.backbones.stack import Costs
from gacc.recipes.data.corpus import Style
from gacc.recipes.objectives.masking import predicted


class BertTask(NativeTask):
    format = BERT
    name = "BERT masked LM"
    style: Style = "masked"

    def new_shape(self, vocab_size: int) -> Shape:
        return from_keys(self.keys, vocab_size, max(POSITIONS, self.data.seq_len), NORM_EPS)

    def build(self, shape: Shape) -> Bert:
        return Bert(shape)

    def costs(self, shape: Shape) -> Costs:
        length = self.data.seq_len
        share = predicted(length) / length
        head = 6 * share * shape.hidden * (shape.hidden + shape.vocab_size)
        return Costs(shape.block_flops(length), shape.block_flops(length, share), head)

    def export_settings(self) -> dict[str, Any]:
        return {"architectures": ["BertForMaskedLM"], "pad_token_id": self.corpus.tokenizer.pad_id}
