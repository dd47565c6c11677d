"""The networks, in plain torch. Nothing here knows of Lightning, files or tokenizers.

Shapes in comments: B rows, T positions, S source positions, D width, K error width, H heads, E head width.
"""

from pcformer.model.decoder import Decoder, DecoderOutput, Encoder, PredictiveDecoderLayer
from pcformer.model.error_path import ErrorTrace, free_energy
from pcformer.model.state import DecoderState, ForwardContext, LayerState, Source

__all__ = [
    "Decoder",
    "DecoderOutput",
    "DecoderState",
    "Encoder",
    "ErrorTrace",
    "ForwardContext",
    "LayerState",
    "PredictiveDecoderLayer",
    "Source",
    "free_energy",
]
