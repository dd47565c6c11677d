# Multi30k English-German, sized for a CPU. The files are in data/task1/raw of github.com/multi30k/dataset.
#
#   pcformer fit --config multi30k-laptop --data.train multi30k/train --data.valid multi30k/val
#   pcformer evaluate runs/multi30k-laptop --data multi30k/test_2016_flickr
task: translation
out: runs/multi30k-laptop
data:
  source: en
  target: de
  vocab_size: 5000
model:
  width: 128
  heads: 4
  encoder_layers: 3
  encoder_ffn_ratio: 3
  layers: 2
  context: 128
  dropout: 0.15
objective:
  beta: 0.1
  label_smoothing: 0.1
train:
  steps: 4000
  batch_tokens: 2048
  lr: 0.005
  warmup: 150
  final_lr_ratio: 0.02
  eval_every: 500
  checkpoint_every: 500
  select: last
