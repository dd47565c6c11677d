"""What can the decoder compute? Train on short strings of a formal task, and test on longer ones.

These names import no torch until a model has to be trained. The hand-set models are in `constructions`.
"""

from pcformer.theory.probes.catalogue import TASKS, depth_advice
from pcformer.theory.probes.plan import Probe, preset
from pcformer.theory.probes.protocol import run_probe

__all__ = ["TASKS", "Probe", "depth_advice", "preset", "run_probe"]
