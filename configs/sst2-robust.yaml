# The network of sst2, trained to resist typos that an attacker chooses. See docs/how-to/robust-training.md.
task: classification
out: runs/sst2-robust
data:
  hub: stanfordnlp/sst2
  vocab_size: 8192
model:
  width: 96
  layers: 2
  heads: 3
  context: 96
  dropout: 0.1
  defence:
    known_words: true
    attack: misspell
    target: answer
    # A higher weight gives more robustness, and costs clean accuracy.
    weight: 0.7
objective:
  beta: 0.1
  gamma: 0.998
train:
  steps: 400
  batch_tokens: 2048
  lr: 3.0e-3
  warmup: 25
  eval_every: 100
  # The validation split is also the reported one, so it must not choose the weights.
  select: last
