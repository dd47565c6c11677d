"""Risk certificates, meta-learning under task shift, and expressivity probes.

These names are the arithmetic, which imports no torch. `certificates.certify` and `meta.meta_learn` apply it to models.
"""

from pcformer.theory.arithmetic import (
    Smoothing,
    binary_kl,
    certificate_bound,
    dirichlet_concentration,
    dirichlet_kl,
    dispersion,
    gate_kl,
    gaussian_kl,
    holdout_bound,
    kl_inverse,
    linear_tv,
    markov_kl,
    naive_bound,
    naive_kl,
    query_bound,
    relaxed_kl_inverse,
    reweighted_tv,
    shifted_bound,
    two_level_bound,
)

__all__ = [
    "Smoothing",
    "binary_kl",
    "certificate_bound",
    "dirichlet_concentration",
    "dirichlet_kl",
    "dispersion",
    "gate_kl",
    "gaussian_kl",
    "holdout_bound",
    "kl_inverse",
    "linear_tv",
    "markov_kl",
    "naive_bound",
    "naive_kl",
    "query_bound",
    "relaxed_kl_inverse",
    "reweighted_tv",
    "shifted_bound",
    "two_level_bound",
]
