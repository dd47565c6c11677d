"""Rollouts: how a language model drifts while it reads its own samples."""

from typing import Any

import torch
from torch import Tensor

from pcformer.decoding.sampling import Sampling
from pcformer.decoding.session import TextSession
from pcformer.model import DecoderOutput

PROMPT_TOKENS = 32
SEGMENT_TOKENS = 128
REPEAT_TOKENS = 4


def step_errors(output: DecoderOutput, predictor_penalty: float) -> dict[str, Tensor]:
    """(B,) each: the means over layers at a pass's last position. Empty for a twin, which predicts nothing."""
    traces = [(trace, trace.penalty) for trace in output.traces if trace.penalty is not None]
    layers = {
        "free_energy": [trace.energy()[:, -1] + predictor_penalty * penalty for trace, penalty in traces],
        "prediction_error": [trace.squared_error()[:, -1] for trace, _ in traces],
    }
    return {name: torch.stack(values).mean(0) for name, values in layers.items() if values}


def segment_means(steps: list[dict[str, Tensor]]) -> dict[str, float | None]:
    """Each metric's mean over these steps and their rows. As in `evaluate`, a twin's free energy is None."""
    means = {name: torch.cat([step[name] for step in steps]).mean().item() for name in steps[0]}
    return means | {"free_energy": means.get("free_energy")}


@torch.inference_mode()
def roll_out(
    session: TextSession, truth: Tensor, inject_every: int | None, sampling: Sampling, predictor_penalty: float
) -> list[dict[str, Any]]:
    """Prefill the start of each row of `truth`, then sample the rest, taking the true token at every `inject_every`.

    Gives one record for each segment of positions. `inject_every` 1 is the true text itself.
    """
    session.prefill(truth[:, :PROMPT_TOKENS])
    generator, tokens, steps = sampling.generator(truth.device), [], []
    for position, true_token in enumerate(truth[:, PROMPT_TOKENS:].T, 1):
        sampled = sampling.choose(session.logits(), generator)
        tokens.append(true_token if inject_every and position % inject_every == 0 else sampled)
        session.step(tokens[-1])
        steps.append(step_errors(session.output, predictor_penalty))
    repeated = torch.tensor([repeats(row) for row in torch.stack(tokens, 1).tolist()], dtype=torch.float32)
    return [
        {
            "inject_every": inject_every,
            "position": min(start + SEGMENT_TOKENS, len(steps)),
            **segment_means(steps[start : start + SEGMENT_TOKENS]),
            "repetition": repeated[:, start : start + SEGMENT_TOKENS].mean().item(),
        }
        for start in range(0, len(steps), SEGMENT_TOKENS)
    ]


def repeats(tokens: list[int]) -> list[bool]:
    """Whether the n-gram of REPEAT_TOKENS tokens that ends at each position has occurred before."""
    first_seen: dict[tuple[int, ...], int] = {}
    ends = range(1, len(tokens) + 1)
    return [first_seen.setdefault(tuple(tokens[max(0, end - REPEAT_TOKENS) : end]), end) < end for end in ends]
