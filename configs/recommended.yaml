# What reaches a given loss soonest: under two minutes on one core. docs/reference/results/language.md measures it.
# It has NO prediction. It is the strong twin, with an untied head, and with tables of token pairs and of values.
# Those tables hold most of its parameters, and cost no matmuls.
# --model.kind predictive adds the best layer found so far. That wins at equal tokens, but its steps take longer.
out: runs/recommended
data:
  vocab_size: 1024
model:
  kind: strong
  width: 64
  heads: 2
  layers: 3
  context: 256
  activation: swiglu
  norm: layer # faster than rms on a CPU
  rotary_share: 0.5
  tie_embeddings: false
  bigrams: 16384
  value_embeddings: true
  predictive: {place: output, backbone: strong, memory: recall, observation: head}
train:
  steps: 960
  batch_tokens: 2048
  lr: 0.012
  adamw_lr_ratio: 2
  adam_beta1: 0.7
  warmup: 20
  eval_tokens: 16384
