# As fedpft_cifar10.yaml, with a fifth of the clients in each round. Each method keeps the rate that it chose there.
experiment:
  data:
    source: cifar10
    resize: 16
    partition: {name: dirichlet_mix, clients: 20, alpha: 0.5, samples: 250}
    split: {val: 0.2}
  model: {name: cnn, channels: [16, 32], hidden: [64], norm: batch}
  rounds: 75
  participation: 0.2
  train: {epochs: 5, batch_size: 50, momentum: 0.9}
  eval: {every: 15, diagnostics: mismatch}
methods:
  FedPFT: {set: &pft {algorithm: fedpft, train.epochs: 1, train.lr: 0.1}}
  FedPFT, refreshed: {set: {<<: *pft, personalize: {name: adapt, lr: 0.1}}}
  FedAvg: {set: {train.lr: 0.03}}
  FedAvg + FT: {set: {train.lr: 0.03, personalize: ft}}
  FedAvg + tuned head: {set: {train.lr: 0.03, personalize: lp}}
  FedPer: {set: {algorithm: fedper, train.lr: 0.003}}
  FedRep: {set: {algorithm: fedrep, train.epochs: 1, train.lr: 0.01}}
  Local: {set: {algorithm: local, train.lr: 0.03}}
columns: [test/local, test/mismatch]
