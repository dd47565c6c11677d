# The fair protocol: text read once, at over 20 tokens for each parameter outside the embedding.
# The layer is `tuned`, on the strong twin. The rate is where the search for each variant's best one starts.
data:
  vocab_size: 1024
model:
  width: 48
  heads: 2
  layers: 2
  activation: swiglu
  norm: rms
  context: 256
  rotary_share: 0.5
  predictive: {place: output, backbone: strong, memory: recall}
train:
  steps: 820
  batch_tokens: 2048
  lr: 0.024
  eval_tokens: 16384
  select: last
  checkpoint_every: 200
log:
  every: 50
  report: false
