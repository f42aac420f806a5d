# Accuracy against ε under central differential privacy. Each method's clipping norm is tuned at each ε.
experiment:
  data:
    source: fashion_mnist
    partition: {name: dirichlet_mix, clients: 1000, alpha: 0.5}
  model: {name: mlp, hidden: [64]}
  rounds: 60
  clients_per_round: 100
  train: {batch_size: 16, lr: 0.1}
  eval: {every: 10, clients: 300, panel: 10}
  privacy: {epsilon: 4, delta: 1.0e-5}
methods:
  FedAvg: {}
  FedPer: {set: {algorithm: fedper}}
  FedAvg + LP-FT: {set: {personalize: lp_ft}}
settings:
  "ε = 0.25": {privacy.epsilon: 0.25}
  "ε = 1": {privacy.epsilon: 1}
  "ε = 4": {privacy.epsilon: 4}
  "ε = 16": {privacy.epsilon: 16}
  No noise: {privacy.noise_multiplier: 0}
space:
  privacy.clip: {grid: [0.03, 0.1, 0.3, 1]}
columns: [test/local]
