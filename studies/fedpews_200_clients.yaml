# FedPeWS against FedAvg with 200 clients, a tenth of them in each round, on CIFAR-10 and MNIST as 20 classes.
#
# The design:
# - The network, the rates, the batch, the warmup and the equal weights are the paper's. Nothing is tuned.
# - The main score is the accuracy on the whole test set after the last round.
experiment:
  data:
    source: {name: join, members: [cifar10, {source: {name: mnist, root: mnist}}], labels: stacked}
    subsample: {train: 400, test: 100, per_class: true}
    resize: 32
    partition: {name: dirichlet, clients: 200, alpha: 0.5}
    split: {val: 0}
  model: {name: cnn, channels: [32, 64, 128], hidden: []}
  rounds: 500
  participation: 0.1
  train: {batch_size: 64, lr: 0.01, schedule: {name: steps, after: [200, 400]}}
  eval: {every: 25}
methods:
  FedAvg: {set: {algorithm: &base {name: fedavg, weighting: uniform}}}
  FedPeWS: {set: {algorithm: {name: fedpews, base: *base, warmup_rounds: 25, diversity: 0.5}}}
seeds: [1, 2, 3, 4, 5]
repartition: true
columns: [test/pooled, training/bytes_up]
