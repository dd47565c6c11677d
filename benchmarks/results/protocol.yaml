# The fair protocol: text read once, at 20 tokens for each parameter outside the embedding.
# The layer is that of the recipe `output-errors`. The size is the middle one of sizes.yaml.
data:
  vocab_size: 1024
model:
  width: 48
  heads: 2
  layers: 2
  context: 256
  activation: swiglu
  norm: rms
  rotary_share: 0.5
  predictive: {place: output, backbone: strong, memory: recall}
train:
  steps: 640
  batch_tokens: 2048
  lr: 0.024 # where the search for each variant's best rate starts
  eval_tokens: 16384
  select: last
log:
  every: 20
  report: false
