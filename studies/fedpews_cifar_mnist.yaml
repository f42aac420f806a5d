# FedPeWS against FedAvg with two clients. One has CIFAR-10 and the other MNIST, as 20 classes.
#
# The design:
# - The network, the rate, the batch and the rounds are the paper's. Nothing is tuned.
# - The diversity of 5 and the warmup of 40% are the values that the authors suggest.
# - The main score is the accuracy on the whole test set after the last round.
experiment:
  data:
    source: {name: join, members: [cifar10, {source: {name: mnist, root: mnist}}], labels: stacked}
    subsample: {train: 400, test: 100, per_class: true}
    resize: 32
    split: {val: 0}
  model: {name: cnn, channels: [32, 64, 128], hidden: []}
  rounds: 300
  train: {batch_size: 64, lr: 0.01}
  eval: {every: 10}
methods:
  FedAvg: {}
  FedPeWS: {set: {algorithm: {name: fedpews, warmup_share: 0.4, diversity: 5}}}
seeds: [1, 2, 3, 4, 5]
columns: [test/pooled]
