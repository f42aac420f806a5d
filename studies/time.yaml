# Accuracy against simulated time. About 20 clients train at once, and each method takes 2,000 updates.
experiment:
  data:
    source: fashion_mnist
    subsample: {train: 24000}
    partition: {name: dirichlet, clients: 200, alpha: 0.5}
  model: {name: mlp, hidden: [64]}
  rounds: 100
  clients_per_round: 20
  eval: {every: 4, panel: 10, target: 0.75}
  clock: {sample_seconds: 0.005, bandwidth_mb: 1, spread: 0.6}
methods:
  Synchronous: {}
  Over-selected: {set: {clock.over_select: 1.3}}
  FedBuff: {set: {asynchronous.buffer: 10, rounds: 200}}
space:
  train.lr: {grid: [0.03, 0.1, 0.3]}
metric: val/pooled
columns: [test/pooled, training/simulated_seconds, training/simulated_seconds_to_test_target]
