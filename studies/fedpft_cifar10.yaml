# FedPFT against its baselines and controls, on CIFAR-10 with Dirichlet clients. All train 5 epochs a round.
# For 20% participation, add: participation=0.2 rounds=75
experiment:
  data:
    source: cifar10
    resize: 16
    partition: {name: dirichlet_mix, clients: 20, alpha: 0.5, samples: 250}
    split: {val: 0.2}  # 200 training, 50 validation and about 50 test images each
  model: {name: cnn, channels: [16, 32], hidden: [64], norm: batch}
  rounds: 30
  train: {epochs: 5, batch_size: 50, momentum: 0.9}
  eval: {every: 5, diagnostics: [mismatch, cosine, gradient_divergence]}
space:
  train.lr: {grid: [0.01, 0.03, 0.1]}
methods:
  FedPFT: {set: {algorithm: fedpft, train.epochs: 1}}
  FedAvg: {}
  FedAvg + FT: {set: {personalize: ft}}
  FedAvg + tuned head: {set: {personalize: lp}}
  FedPer: {set: {algorithm: fedper}}
  FedRep: {set: {algorithm: fedrep, train.epochs: 1}}
  Local: {set: {algorithm: local}}
  No prompts: {set: {algorithm: {name: fedpft, prompts: 0}, train.epochs: 1}}
  Private adapter: {set: {algorithm: fedpft_adapter, train.epochs: 1}}
columns: [test/local, test/probe, test/match, test/mismatch, test/cosine, training/relative_gradient_divergence]
