# As fedpft_cifar10.yaml, with a fifth of the clients in each round.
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
  FedPFT: {set: {algorithm: fedpft, train.epochs: 1}, space: &high {train.lr: {grid: [0.03, 0.1, 0.3]}}}
  FedPFT, refreshed: {set: {algorithm: fedpft, train.epochs: 1, personalize: {name: adapt, lr: 0.1}}, space: *high}
  FedAvg: {space: &low {train.lr: {grid: [0.003, 0.01, 0.03]}}}
  FedAvg + FT: {set: {personalize: ft}, space: *low}
  FedAvg + tuned head: {set: {personalize: lp}, space: *low}
  FedPer: {set: {algorithm: fedper}, space: *low}
  FedRep: {set: {algorithm: fedrep, train.epochs: 1}, space: {train.lr: {grid: [0.01, 0.03, 0.1]}}}
  Local: {set: {algorithm: local}, space: *low}
columns: [test/local, test/mismatch]
