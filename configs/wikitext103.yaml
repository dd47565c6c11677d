# WikiText-103 on one GPU: predictive layers in GPT-2-small's shape, for about 12 epochs, with a free-energy loss whose
# beta decays, and a curriculum of teacher forcing.
# The learning rate is untuned at this size; `pcformer compare --config wikitext103` tunes it for each variant.
out: runs/wikitext103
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
  dropout: 0.1
objective:
  beta: 0.3
  gamma: 0.9999 # beta has halved, and reached its floor, after 6,900 steps
curriculum:
  stages:
    - {share: 0.6, teacher_forcing: 1.0}
    - {share: 0.2, teacher_forcing: 0.98}
    - {share: 0.2, teacher_forcing: 0.95}
train:
  steps: 12000
  batch_tokens: 131072
  accumulation: 4 # 32 rows at a time; raise it on a GPU with less than 40 GB
  lr: 2e-3
  warmup: 300
  eval_every: 500
  checkpoint_every: 500
  compile: true
