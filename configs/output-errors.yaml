# A small model that remembers the errors of its own next-token predictions, and recalls them in similar places.
# It has no free-energy loss, no EMA and no curriculum. Its control without prediction is `observe`.
# `recommended` reaches about its loss in half the time; docs/reference/results/language.md compares them.
out: runs/output-errors
data:
  vocab_size: 1024
model:
  width: 64
  heads: 2
  layers: 3
  context: 256
  activation: swiglu
  norm: rms
  rotary_share: 0.5
  predictive: {place: output, backbone: strong, memory: recall}
train:
  steps: 1640
  batch_tokens: 2048
  lr: 0.012
  eval_tokens: 16384
