# The best way found to predict inside the layers, at 3 million parameters. docs/reference/results/language.md compares it.
# Every layer predicts two thirds of the next token's embedding, and recalls how it erred in similar places.
out: runs/tuned
model:
  width: 216
  layers: 4
  heads: 6
  predictive:
    observation: embedding
    error_width: 144 # two thirds of model.width, in whole heads: as many parameters as the default layer has
    memory: recall
objective:
  beta: 1.0
train:
  steps: 1000
  batch_tokens: 512
  lr: 6e-3
  eval_tokens: 16384
  select: last
