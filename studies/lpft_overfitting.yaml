# Personalized overfitting: the scores after every epoch, for several rates, sparsities and proximal strengths.
#
# The design:
# - The clients and the rounds are like those of lpft_cifar10c.yaml. Nothing is tuned, so nothing is held out for that.
# - The rate is 0.01 unless the row gives another.
# - The paper's claim holds for a row if, from epoch 1 to epoch 15, its global accuracy falls and its local one does not.
experiment:
  data:
    source: cifar10
    subsample: {train: 10000, test: 5000}
    partition: {name: iid, clients: 50}
    shift: corruptions
    split: {val: 0}
  model: {name: cnn, channels: [16, 32], hidden: [64], norm: batch}
  rounds: 80
  train: {batch_size: 25, lr: 0.02, momentum: 0.9}
  eval: {every: 0, panel: 5, diagnostics: epochs}
methods:
  FT, rate 0.01: {set: {personalize: ft}}
  FT, rate 0.001: {set: {personalize: {name: ft, lr: 0.001}}}
  FT, rate 0.0001: {set: {personalize: {name: ft, lr: 0.0001}}}
  Sparse FT, sparsity 0.5: {set: {personalize: {name: sparse_ft, sparsity: 0.5}}}
  Sparse FT, sparsity 0.9: {set: {personalize: {name: sparse_ft, sparsity: 0.9}}}
  Sparse FT, sparsity 0.99: {set: {personalize: {name: sparse_ft, sparsity: 0.99}}}
  Proximal FT, μ = 0.01: {set: {personalize: {name: proximal_ft, mu: 0.01}}}
  Proximal FT, μ = 0.1: {set: {personalize: {name: proximal_ft, mu: 0.1}}}
  Proximal FT, μ = 1: {set: {personalize: {name: proximal_ft, mu: 1}}}
  LP-FT: {set: {personalize: lp_ft}}
seeds: [1, 2, 3, 4, 5]
repartition: true
columns: [test/global, test/local]
