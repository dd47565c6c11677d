"""The networks, in plain torch. Nothing here knows of Lightning, files or tokenizers.

Read `layer.py` for the layer, `error_path.py` for what is predictive about it, and `energy.py` for its loss.
The design: pre-norm, RoPE, QK norm, tied embeddings, no biases, and rows that are padded on the right.
Shapes in comments: B rows, T positions, S source positions, D width, K error width, H heads, E head width.
"""

from pcformer.model.decoder import Decoder, DecoderOutput, Encoder, start_at_zero
from pcformer.model.energy import free_energy
from pcformer.model.error_path import ErrorPath, ErrorTrace
from pcformer.model.layer import PredictiveDecoderLayer
from pcformer.model.memory import Errors, Memory
from pcformer.model.state import DecoderState, ForwardContext, LayerState, MemoryState, Source

__all__ = [
    "Decoder",
    "DecoderOutput",
    "DecoderState",
    "Encoder",
    "ErrorPath",
    "ErrorTrace",
    "Errors",
    "ForwardContext",
    "LayerState",
    "Memory",
    "MemoryState",
    "PredictiveDecoderLayer",
    "Source",
    "free_energy",
    "start_at_zero",
]
