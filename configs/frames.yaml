# Predict the next frame of arrays or sound, with a model that trains in under a minute on one CPU core.
#
#   pcformer fit --config frames --data.train episodes.npz --data.frames.observed action --out runs/world
#   pcformer fit --config frames --data.train recordings/ --data.frames.loss gaussian --out runs/speech
#
# docs/how-to/streams.md is its guide.
task: frames
out: runs/frames
model:
  width: 64
  layers: 2
  heads: 2
  context: 64
objective:
  beta: 0.1
train:
  steps: 600
  batch_tokens: 1024  # frames
  lr: 0.024
  eval_every: 300
