"""The translation model: a standard encoder, and the decoder with cross-attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pcformer.config import Config
from pcformer.data.batches import Batch
from pcformer.errors import require
from pcformer.model import DecoderOutput, Encoder, Source
from pcformer.model.decoder import LayerClass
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
        if len(self.prefix):
            x = torch.cat([self.vocabulary.embedding(self.prefix).expand(len(x), -1, -1), x], 1)
        return self.encoder(x, lengths + len(self.prefix))

    def decode(self, batch: Batch) -> DecoderOutput:
        assert batch.source is not None and batch.source_lengths is not None  # noqa: PT018
        source = self.encode(batch.source, batch.source_lengths)
        return self.decoder(self.vocabulary.embedding(batch.inputs), batch.lengths, source=source)

    def flops(self, batch: Batch) -> float:
        assert batch.source_lengths is not None
        lengths = batch.source_lengths + len(self.prefix)
        return super().flops(batch._replace(source_lengths=lengths)) + stack_flops(self.encoder, lengths, causal=False)
