# 24 personalizations of a few seconds each, after one federated stage of about half a minute.
experiment:
  data:
    source: fashion_mnist
    subsample: {train: 12000, test: 1000}
    partition: {name: dirichlet, clients: 40, alpha: 0.5}
  model: lenet
  rounds: 50
  train: {batch_size: 20, lr: 0.05}
  eval: {every: 0, panel: 10}
  personalize: {name: ft, epochs: 2}
space:
  personalize.lr: {loguniform: [0.0001, 0.03]}
trials: 24
