# Sentiment on SST-2, from scratch, in a few minutes on a CPU. The learning rate suits the plain twin as well.
task: classification
out: runs/sst2
data:
  hub: stanfordnlp/sst2
  vocab_size: 8192
model:
  width: 96
  layers: 2
  heads: 3
  context: 96
  dropout: 0.1
objective:
  beta: 0.1
train:
  steps: 800
  batch_tokens: 2048
  lr: 3.0e-3
  eval_every: 200
  # The validation split is also the reported one, so it must not choose the weights.
  select: last
