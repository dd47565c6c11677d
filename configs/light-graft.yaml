# Narrow error paths on a frozen published model, which --model.pretrained chooses. It needs the extra [pretrained].
# Add --model.lora.rank 8 to train LoRA beside them. docs/reference/results/fine-tuning.md compares the two.
out: runs/light-graft
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  kind: predictive
  predictive:
    error_width: 48
train:
  new_parts_only: true
  optimizer: adamw
  lr: 1e-3 # suits the small Pythias; `pcformer compare` tunes it for your model
