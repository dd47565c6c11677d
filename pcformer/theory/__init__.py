"""Risk certificates, meta-learning under task shift, and expressivity probes.

These names are the arithmetic, which imports no torch. `certificates.certify` and `meta.meta_learn` apply it to models.
"""

from pcformer.theory.arithmetic import *  # noqa: F403
