# The clipping norm under differential privacy. A small norm slows learning, and a large one adds more noise.
# To scale up: name your own experiment, and search train.lr beside the norm.
experiment:
  data:
    source: digits
    partition: {name: iid, clients: 100}
  model: {name: mlp, hidden: [32]}
  rounds: 50
  participation: 0.5
  train: {batch_size: 8, lr: 0.1}
  privacy: {epsilon: 8}
methods:
  fixed: {space: {privacy.clip: {grid: [0.01, 0.03, 0.1, 0.3, 1, 3]}}}
  adaptive: {set: {privacy.clip: adaptive}, space: {privacy.quantile: {grid: [0.1, 0.5, 0.9]}}}
