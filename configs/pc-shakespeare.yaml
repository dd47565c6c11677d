# Learning by predictive coding, on the characters of Tiny Shakespeare, with a model of FabricPC's shape.
# The text is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
#
#   pcformer fit --config pc-shakespeare --data.train input.txt
#   pcformer compare --config pc-shakespeare --data.train input.txt --variants pc,backprop
out: runs/pc-shakespeare
data:
  tokenizer: bytes
model:
  kind: plain
  width: 64
  layers: 2
  heads: 8
  context: 128
  ffn_width: 256
learning:
  rule: pc
  solver: local
train:
  steps: 1000
  batch_tokens: 2048
  lr: 0.024
  eval_every: 100
  checkpoint_every: 100
