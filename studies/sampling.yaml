# Three clients in a round, out of 100 with skewed labels, chosen by each sampler.
experiment:
  data:
    source: fashion_mnist
    subsample: {train: 24000}
    partition: {name: dirichlet, clients: 100, alpha: 0.3}
  model: {name: mlp, hidden: [64]}
  algorithm: {name: fedavg, weighting: uniform}
  rounds: 200
  clients_per_round: 3
  eval: {every: 10, panel: 10, target: 0.7}
methods:
  Uniform: {}
  Poisson: {set: {sampler: poisson}}
  Power of choice, 6: {set: {sampler: {name: power_of_choice, candidates: 6}}}
  Power of choice, 15: {set: {sampler: {name: power_of_choice, candidates: 15}}}
space:
  train.lr: {grid: [0.01, 0.03, 0.1]}
metric: val/pooled
columns: [test/pooled, training/rounds_to_test_target, training/bytes_down]
