"""The backbone of gacc's own BERT, as a masked language model or as a classifier."""

from typing import Any

from gacc.launcher.task import Batch
from gacc.recipes.backbones.bert.format import BERT
from gacc.recipes.backbones.bert.model import Bert, LabelHead
from gacc.recipes.backbones.converted import ConvertedBackbone
from gacc.recipes.backbones.shape import LayerNormShape
from gacc.recipes.backbones.spec import ModelSpec, Workload
from gacc.recipes.backbones.stack import Costs, Stack

NORM_EPS = 1e-12
POSITIONS = 512


class BertBackbone(ConvertedBackbone):
    styles = ("masked", "labelled")
    format = BERT

    @property
    def token_types(self) -> int:
        if self.stored_shape is not None:
            return self.stored_shape.types
        return int(self.new_config({}, {}).config.get("type_vocab_size", LayerNormShape.types))

    def new_shape(self, spec: ModelSpec) -> LayerNormShape:
        positions = max(POSITIONS, spec.seq_len)
        return LayerNormShape.from_keys(self.keys, vocab_size=spec.vocab_size, positions=positions, norm_eps=NORM_EPS)

    def make(self, shape: LayerNormShape, spec: ModelSpec) -> Bert:
        return Bert(shape, None if spec.classes is None else len(spec.classes.names))

    def new_parameters(self, model: Bert) -> list[str]:
        if not isinstance(model.head, LabelHead):
            return []
        return [name for name, _ in model.head.named_parameters("head")]

    def extra_fields(self, batch: Batch) -> Batch:
        if "mask" not in batch or batch["mask"].all():
            return {}
        return {"non_pad_indices": batch["mask"].flatten().nonzero()[:, 0]}

    def costs(self, model: Stack, workload: Workload) -> Costs:
        shape = model.shape
        length, predicted = workload
        words = 0 if isinstance(model.head, LabelHead) else shape.vocab_size
        head = 6 * predicted * shape.hidden * (shape.hidden + words)
        return Costs(shape.block_flops(length), shape.block_flops(length, predicted), head)

    def title(self, spec: ModelSpec) -> str:
        shape = self.shape(spec)
        kind = "masked LM" if spec.classes is None else "classifier"
        return f"BERT {kind}, {shape.layers} layers x {shape.hidden}, {shape.heads} heads"

    def export_settings(self, spec: ModelSpec) -> dict[str, Any]:
        assert spec.tokenizer is not None
        settings = {"architectures": ["BertForMaskedLM"], "pad_token_id": spec.tokenizer.pad_id}
        if spec.classes is None:
            return settings
        return settings | {"architectures": ["BertForSequenceClassification"], **spec.classes.settings()}
