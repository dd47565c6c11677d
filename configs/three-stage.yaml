# The textbook curriculum, on the built-in corpus: teacher forcing falls to nothing while beta rises.
# Warning: it wrecks the model, because the last stage asks for the true text after a context
# that the model has made up. It is here to be measured, not to be copied.
out: runs/three-stage
objective:
  gamma: 1.0
curriculum:
  stages:
    - {share: 0.34, teacher_forcing: 1.0, beta: 0.0}
    - {share: 0.33, teacher_forcing: 0.5, beta: 0.05}
    - {share: 0.33, teacher_forcing: 0.0, beta: 0.1}
train:
  select: last # the best validation loss would hide what the last stage does
