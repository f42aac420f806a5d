# LP-FT against the other personalizers, on CIFAR-10 with another corruption for each client.
#
# The design:
# - As in the paper, there are 50 clients. Each has 200 training, 50 validation and 100 test images.
# - The rounds are not tuned. Each personalizer's rate is chosen by local validation accuracy, with seed 0. If the
#   winner is at an edge of its grid, that grid grows by one value. All other options have their defaults.
# - The main score is the global test accuracy, and the main comparison is LP-FT against FT.
# - "FT, 10 epochs" trains the body for as long as LP-FT does. "Statistics alone" changes only BatchNorm's statistics.
experiment:
  data:
    source: cifar10
    subsample: {train: 12500, test: 5000}
    partition: {name: iid, clients: 50}
    shift: corruptions
    split: {val: 0.2}
  model: {name: cnn, channels: [16, 32], hidden: [64], norm: batch}
  rounds: 80
  train: {batch_size: 25, lr: 0.02, momentum: 0.9}
  eval: {every: 0, diagnostics: distortion}
methods:
  FT: {set: {personalize: ft}, space: &rates {personalize.lr: {grid: [0.00001, 0.0001, 0.001, 0.01]}}}
  FT, 10 epochs: {set: {personalize: {name: ft, epochs: 10}}, space: *rates}
  Proximal FT: {set: {personalize: proximal_ft}, space: *rates}
  Soup FT: {set: {personalize: soup_ft}, space: *rates}
  Sparse FT: {set: {personalize: sparse_ft}, space: *rates}
  LSS FT: {set: {personalize: lss_ft}, space: *rates}
  LP-FT: {set: {personalize: lp_ft}, space: *rates}
  LP: {set: {personalize: lp}, space: *rates}
  LoRA: {set: {personalize: lora}, space: *rates}
  Adapter: {set: {personalize: adapter}, space: *rates}
  Statistics alone: {set: {personalize: {name: lp, lr: 0, epochs: 5, update_statistics: true}}}
  FedAvg: {}
seeds: [1, 2, 3, 4, 5]
repartition: true
columns: [test/global, test/local, test/worst, test/relative_distortion]
