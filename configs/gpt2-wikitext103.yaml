# GPT-2 with error paths added, fine-tuned on WikiText-103 on one GPU, for about one pass over the text.
# It needs the extra [pretrained]. The learning rate is untuned at this length;
# `pcformer compare --config gpt2-wikitext103` tunes it for each variant.
out: runs/gpt2-wikitext103
data:
  hub: Salesforce/wikitext
  subset: wikitext-103-raw-v1
  revision: b08601e04326c79dfdd32d625aee71d232d685c3
model:
  pretrained: openai-community/gpt2
  context: 1024
  dropout: 0.1
train:
  steps: 3600
  batch_tokens: 32768
  accumulation: 4 # 8 rows at a time
  lr: 1e-4
  warmup: 100
