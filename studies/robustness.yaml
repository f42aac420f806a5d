# Each aggregation rule under each attack. A fifth of the clients are faulty, and all clients are in every round.
experiment:
  data:
    source: fashion_mnist
    subsample: {train: 5000, test: 4000}
    partition: {name: dirichlet, clients: 20, alpha: 1.0}
  model: {name: mlp, hidden: [64]}
  algorithm: {name: fedavg, weighting: uniform}
  rounds: 40
  train: {lr: 0.05}
  eval: {every: 10, panel: 2}
methods:
  Mean: {}
  Clipped mean: {set: {aggregation: clipped_mean}}
  Median: {set: {aggregation: median}}
  Trimmed mean: {set: {aggregation: trimmed_mean}}
  Krum: {set: {aggregation: krum}}
  Multi-Krum: {set: {aggregation: multi_krum}}
  Geometric median: {set: {aggregation: geometric_median}}
settings:
  No attack: {attack: null}
  Label flip: {attack: label_flip}
  Sign flip: {attack: {name: sign_flip, scale: 5}}
  Noise: {attack: noise}
  IPM: {attack: ipm}
  ALIE: {attack: {name: alie, z: 1.5}}
columns: [test/central]
