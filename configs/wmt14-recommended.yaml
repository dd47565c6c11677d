# WMT14 English-German with the layer of `output-errors`, in the shape and schedule of Transformer base. Unlike
# `wmt14`, it predicts only at the output, and has no free-energy loss, no EMA and no curriculum.
# That layer was chosen on language modelling, and a single sentence gives it little to recall, so run the baseline
# too: add --model.kind strong --out runs/wmt14-strong. The learning rate is untuned.
#
#   pcformer fit --config wmt14-recommended
#   pcformer evaluate runs/wmt14-recommended --split test      # newstest2014, all 3,003 lines
task: translation
out: runs/wmt14-recommended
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
  ffn_ratio: 2.6875 # gated, and about as large as Transformer base's
  encoder_ffn_ratio: 2.6875
  activation: swiglu
  norm: rms
  rotary_share: 0.5
  dropout: 0.1
  predictive: {place: output, backbone: strong, memory: recall}
objective:
  label_smoothing: 0.1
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
