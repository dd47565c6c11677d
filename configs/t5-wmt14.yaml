# t5-small with error paths added to its decoder, fine-tuned on WMT14 English-German on one GPU, for about one pass.
# It needs the extra [pretrained]. The learning rates are untuned at this length;
# `pcformer compare --config t5-wmt14` tunes them for each variant.
#
#   pcformer fit --config t5-wmt14
#   pcformer evaluate runs/t5-wmt14 --split test --whole_lines      # newstest2014, all 3,003 lines
task: translation
out: runs/t5-wmt14
data:
  hub: wmt/wmt14
  subset: de-en
  revision: b199e406369ec1b7634206d3ded5ba45de2fe696
  source: en
  target: de
model:
  pretrained: google-t5/t5-small
  context: 256
  dropout: 0.1
train:
  steps: 10000
  batch_tokens: 16384
  optimizer: adamw
  lr: 2e-4
  new_parts_lr: 1e-3
  warmup: 200
  eval_every: 1000
  checkpoint_every: 1000
log:
  every: 100
