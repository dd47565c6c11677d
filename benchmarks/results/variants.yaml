# For the recipe `recommended`: the layer, its control without prediction, and the strong twin.
predictive: {train.steps: 640}
observe: {train.steps: 640}
strong: {train.steps: 640}
# A predictive step takes 1.2 times as long as a strong one.
strong-equal-time: {model.kind: strong, train.steps: 768}
