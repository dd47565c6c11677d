"""The translation model: a standard encoder, and the decoder with cross-attention."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from pcformer.config import Config
from pcformer.data.batches import Batch
from pcformer.errors import require
from pcformer.model import Encoder, ErrorTrace, Source
from pcformer.model.blocks import Block, States
from pcformer.model.decoder import LayerBlock, LayerClass
from pcformer.model.flops import stack_flops
from pcformer.tasks.model import TokenModel


class TranslationModel(TokenModel):
    """Both languages share one embedding."""

    prefix: Tensor
    """The tokens that the encoder reads before each source. They do not count against the context."""

    def __init__(self, config: Config, vocab_size: int, layer: LayerClass, prefix: Sequence[int] = ()) -> None:
        super().__init__(config, vocab_size, layer, cross_attention=True)
        self.encoder = Encoder(config.model)
        self.register_buffer("prefix", torch.tensor(prefix, dtype=torch.long), persistent=False)
        require(
            not prefix or config.model.positions != "learned", "data.prefix needs other model.positions than learned."
        )

    def encode(self, ids: Tensor, lengths: Tensor) -> Source:
        return self.encode_vectors(self.vocabulary.embedding(ids), lengths)

    def encode_vectors(self, x: Tensor, lengths: Tensor) -> Source:
        return self.encoder(self._prefixed(x), lengths + len(self.prefix))

    def blocks(self, x: Tensor, batch: Batch) -> list[LayerBlock]:
        """The source's embedding and the encoder's layers come before the decoder's."""
        source, lengths = batch.source, batch.source_lengths
        assert source is not None and lengths is not None  # noqa: PT018
        shape = x.new_empty(len(source), len(self.prefix) + source.shape[1], 0)
        encoding = self.encoder.context(shape, lengths + len(self.prefix))
        decoding = self.decoder.context(x, batch.lengths, source_mask=encoding.attention_mask, ids=batch.inputs)
        embedding = Block({}, partial(self._embed_source, source))
        return [embedding, *self.encoder.blocks(encoding), *self.decoder.blocks(decoding)]

    def _embed_source(self, ids: Tensor) -> tuple[States, list[ErrorTrace]]:
        return {self.encoder.input_name: self._prefixed(self.embed(ids))}, []

    def _prefixed(self, x: Tensor) -> Tensor:
        return torch.cat([self.embed(self.prefix).expand(len(x), -1, -1), x], 1) if len(self.prefix) else x

    def flops(self, batch: Batch) -> float:
        assert batch.source_lengths is not None
        lengths = batch.source_lengths + len(self.prefix)
        return super().flops(batch._replace(source_lengths=lengths)) + stack_flops(self.encoder, lengths, causal=False)
