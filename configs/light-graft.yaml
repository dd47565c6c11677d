# Narrow error paths on a frozen published model, which --model.pretrained chooses. It needs the extra [pretrained].
# docs/how-to/pretrained.md gives their share of the parameters, and the verdict against LoRA.
out: runs/light-graft
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  predictive:
    error_width: 48
train:
  new_parts_only: true
  optimizer: adamw
  lr: 1e-3 # the best for pythia-31m in 60 steps; `pcformer compare` tunes it for yours
