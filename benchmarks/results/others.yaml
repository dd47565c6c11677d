# With protocol.yaml: what else the layer of `output-errors` has to beat. Each has about as many parameters.
predictive:
strong:
plain:
tuned:
  model.ffn_ratio: 2.0
  model.predictive: {place: layers, observation: embedding, error_width: 24}
  objective.beta: 1.0
tuned-beta-0:
  model.ffn_ratio: 2.0
  model.predictive: {place: layers, observation: embedding, error_width: 24}
  objective.beta: 0.0
