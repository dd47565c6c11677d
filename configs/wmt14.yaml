# WMT14 English-German: a decoder of predictive layers in the shape and schedule of Transformer base, with a free-energy
# loss whose beta decays, and a curriculum of teacher forcing. The learning rate is untuned at this size.
# For German-English, add --data.source de --data.target en.
#
#   pcformer fit --config wmt14
#   pcformer evaluate runs/wmt14 --split test      # newstest2014, all 3,003 lines
task: translation
out: runs/wmt14
data:
  hub: wmt/wmt14
  subset: de-en
  revision: b199e406369ec1b7634206d3ded5ba45de2fe696
  source: en
  target: de
  vocab_size: 32768
model:
  width: 512
  heads: 8
  layers: 6 # and as many in the encoder
  context: 256
  dropout: 0.1
objective:
  beta: 0.3
  gamma: 0.99999 # beta has halved, and reached its floor, after 69,000 steps
  label_smoothing: 0.1
curriculum:
  stages:
    - {share: 0.5, teacher_forcing: 1.0}
    - {share: 0.25, teacher_forcing: 0.9}
    - {share: 0.25, teacher_forcing: 0.8}
train:
  steps: 100000
  batch_tokens: 28672 # about 25,000 target tokens without the padding
  lr: 0.002
  warmup: 4000
  decay: inverse_sqrt
  eval_every: 1000
  checkpoint_every: 1000
  select: average
  average_last: 5
log:
  every: 100
