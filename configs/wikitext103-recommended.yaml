# WikiText-103 on one GPU, with the layer of `output-errors` in GPT-2-small's shape, for about 12 epochs. Unlike
# `wikitext103`, it predicts only at the output, and has no free-energy loss, no EMA and no curriculum.
# That layer has been measured only in far smaller models, and the learning rate is untuned at this size, so run the
# baseline too: add --model.kind strong --out runs/wikitext103-strong, or let `compare` tune both:
#
#   pcformer compare --config wikitext103-recommended --variants predictive,strong
out: runs/wikitext103-recommended
data:
  hub: Salesforce/wikitext
  subset: wikitext-103-raw-v1
  revision: b08601e04326c79dfdd32d625aee71d232d685c3
  vocab_size: 32768
model:
  width: 768
  layers: 12
  heads: 12
  context: 1024
  ffn_ratio: 2.6667 # gated, and as large as GPT-2's
  activation: swiglu
  norm: rms
  rotary_share: 0.5
  dropout: 0.1
  predictive: {place: output, backbone: strong, memory: recall}
train:
  steps: 12000
  batch_tokens: 131072
  accumulation: 4 # 32 rows at a time; raise it on a GPU with less than 40 GB
  lr: 2e-3
  warmup: 300
  eval_every: 500
  checkpoint_every: 500
  compile: true
