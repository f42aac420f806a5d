# The clients' learning rate, for three algorithms. ASHA stops the poor trials early.
# To scale up: name your own experiment, raise `trials`, and set `search: optuna`.
experiment: ../examples/quickstart.yaml
scheduler: asha
space:
  train.lr: {loguniform: [0.003, 1.0]}
methods:
  fedavg: {}
  fedprox: {set: {algorithm: fedprox}, space: {algorithm.mu: {choice: [0.001, 0.01, 0.1, 1]}}}
  scaffold: {set: {algorithm: scaffold}}
trials: 10
