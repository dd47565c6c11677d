# With protocol.yaml. The largest comes first, since the verdict rests on it.
large: {model.width: 64, model.layers: 3, train.steps: 1640}
medium:
small: {model.width: 32, train.steps: 290, train.eval_every: 100}
