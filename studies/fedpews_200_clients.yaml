# FedPeWS against FedAvg with 200 clients, a tenth of them in each round, on two datasets joined as 20 classes.
experiment:
  data:
    source: {name: join, members: [cifar10, fashion_mnist], labels: stacked}
    subsample: {train: 400, test: 200, per_class: true}
    resize: 16
    partition: {name: dirichlet, clients: 200, alpha: 0.5}
  model: {name: cnn, channels: [16, 32, 64], hidden: []}
  rounds: 500
  participation: 0.1
  train: {batch_size: 16, schedule: {name: steps, after: [200, 400]}}
  eval: {every: 25}
metric: val/pooled
space:
  train.lr: {grid: [0.03, 0.1, 0.3]}
methods:
  FedAvg: {}
  FedPeWS: {set: {algorithm: {name: fedpews, warmup_rounds: 25, diversity: 0.5}}}
columns: [test/pooled, training/bytes_up]
