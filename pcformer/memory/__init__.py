"""A memory of errors above a frozen model, which improves its predictions as it reads.

`entries.py` says what is kept, `evidence.py` what is recalled, `correction.py` how that changes a prediction, and
`trust.py` why it cannot do harm. `reader.py` runs a language model with it. `sentences.py` adapts
it to a translator, and `index.py` searches millions of its entries.
"""

from pcformer.memory.correction import CAPACITY, ErrorMemory, Scores
from pcformer.memory.entries import Contexts, recent_tokens
from pcformer.memory.reader import ModelMemory, Reader, context_vectors
from pcformer.memory.store import Store

__all__ = [
    "CAPACITY",
    "Contexts",
    "ErrorMemory",
    "ModelMemory",
    "Reader",
    "Scores",
    "Store",
    "context_vectors",
    "recent_tokens",
]
