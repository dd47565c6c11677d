"""FabricPC's Transformer on Tiny Shakespeare. Run it in an environment of its own, after `pip install fabricpc`:

    taskset -c 0 python benchmarks/learning/fabric.py tiny-shakespeare.txt states --seconds 600 --lr 0.006
    taskset -c 0 python benchmarks/learning/fabric.py tiny-shakespeare.txt epc --steps 1000

It gets Adam at a constant learning rate that decays in the last fifth of the run.
Times are CPU seconds of training, without compiling.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import numpy as np
import optax
from fabricpc.core.inference import InferenceSGDNormClip
from fabricpc.core.inference_epc import EPCInference
from fabricpc.graph_initialization.params_initializer import initialize_params
from fabricpc.models.transformer import create_deep_transformer
from fabricpc.training.trainer import evaluate, make_train_step

CONTEXT, ROWS, REPORTS = 128, 16, 8
SOLVERS = {"states": lambda: InferenceSGDNormClip(0.0175, 12, max_norm=5.0), "epc": lambda: EPCInference(1e-5, 2)}
"""Without its clipping, the state-based solver diverged at a learning rate of 0.012."""


def windows(ids, starts):
    rows = ids[starts[:, None] + np.arange(CONTEXT + 1)]
    return {"x": rows[:, :-1], "y": rows[:, 1:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("solver", choices=SOLVERS)
    parser.add_argument("--lr", type=float, default=0.012)
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--seconds", type=float, default=1e9)
    args = parser.parse_args()

    letters, ids = np.unique(np.frombuffer(args.text.read_bytes(), np.uint8), return_inverse=True)
    train, valid, test = np.split(ids.astype(np.int32), [int(0.9 * len(ids)), int(0.95 * len(ids))])
    graph = create_deep_transformer(2, 64, 8, 256, CONTEXT, len(letters), SOLVERS[args.solver]())
    key, rng = jax.random.PRNGKey(0), np.random.default_rng(0)
    optimizer = optax.inject_hyperparams(optax.adam)(args.lr)
    params = initialize_params(graph, key)
    state, step = optimizer.init(params), make_train_step(graph, optimizer)

    def perplexity(split):
        starts = np.arange(0, len(split) - CONTEXT, CONTEXT)
        batches = [windows(split, part) for part in np.array_split(starts, 15)]
        return float(evaluate(params, graph, batches, {}, key, algorithm="backprop")["perplexity"])

    steps, seconds, done, reports = 0, 0.0, 0.0, 0
    while done < 1:
        lr = args.lr * min(1, 5 * (1 - done))
        state.hyperparams["learning_rate"] = jax.numpy.float32(lr)
        batch, began = windows(train, rng.integers(len(train) - CONTEXT, size=ROWS)), time.process_time()
        params, state, *_ = jax.block_until_ready(step(params, state, batch, key))
        steps, seconds = steps + 1, seconds + (time.process_time() - began if steps > 1 else 0)
        done = max(steps / args.steps, seconds / args.seconds)
        if done * REPORTS >= reports + 1:
            reports += 1
            scores = {"valid": perplexity(valid)} | ({"test": perplexity(test)} if done >= 1 else {})
            print(
                json.dumps({"solver": args.solver, "lr": args.lr, "steps": steps, "seconds": seconds} | scores),
                flush=True,
            )


if __name__ == "__main__":
    main()
