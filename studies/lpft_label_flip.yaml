# LP-FT against FT on Fashion-MNIST, where each client permutes some of the ten labels.
#
# The design:
# - Each of the 20 clients has 200 training, 50 validation and 200 test images.
# - The rounds are not tuned. Each personalizer's rate is chosen at each ratio by local validation accuracy, with seed 0.
#   If a winner is at an edge of the grid, the grid grows by one value.
# - The main score is the global test accuracy, and the main comparison is LP-FT against FT.
experiment:
  data:
    source: fashion_mnist
    subsample: {train: 5000, test: 4000}
    partition: {name: iid, clients: 20}
    shift: label_flip
    split: {val: 0.2}
  model: lenet
  rounds: 80
  train: {batch_size: 25, lr: 0.02, momentum: 0.9}
  eval: {every: 0}
methods:
  FT: {set: {personalize: ft}, space: &rates {personalize.lr: {grid: [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1]}}}
  FT, 10 epochs: {set: {personalize: {name: ft, epochs: 10}}, space: *rates}
  LP-FT: {set: {personalize: lp_ft}, space: *rates}
  LP: {set: {personalize: lp}, space: *rates}
  FedAvg: {}
settings:
  2 of 10: {data.shift.ratio: 0.2}
  3 of 10: {data.shift.ratio: 0.3}
  5 of 10: {data.shift.ratio: 0.5}
seeds: [1, 2, 3, 4, 5]
repartition: true
columns: [test/global, test/local]
