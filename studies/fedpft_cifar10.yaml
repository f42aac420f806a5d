# FedPFT against its baselines, on CIFAR-10 with Dirichlet clients. All train 5 epochs a round.
experiment:
  data:
    source: cifar10
    resize: 16
    partition: {name: dirichlet_mix, clients: 20, alpha: 0.5, samples: 250}
    split: {val: 0.2}  # 200 training, 50 validation and about 50 test images each
  model: {name: cnn, channels: [16, 32], hidden: [64], norm: batch}
  rounds: 50
  train: {epochs: 5, batch_size: 50, momentum: 0.9}
  eval: {every: 5, diagnostics: [mismatch, cosine, gradient_divergence]}
methods:  # three rates each: higher ones where the body trains for only one of the epochs
  FedPFT: {set: {algorithm: fedpft, train.epochs: 1}, space: &high {train.lr: {grid: [0.03, 0.1, 0.3]}}}
  FedPFT, prompts alone: {set: {algorithm: {name: fedpft, align_module: false}, train.epochs: 1}, space: *high}
  FedAvg: {space: &low {train.lr: {grid: [0.003, 0.01, 0.03]}}}
  FedAvg + FT: {set: {personalize: ft}, space: *low}
  FedAvg + tuned head: {set: {personalize: lp}, space: *low}
  FedPer: {set: {algorithm: fedper}, space: *low}
  FedRep: {set: {algorithm: fedrep, train.epochs: 1}, space: &middle {train.lr: {grid: [0.01, 0.03, 0.1]}}}
  Local: {set: {algorithm: local}, space: *low}
columns: [test/local, test/probe, test/match, test/mismatch, test/cosine, training/relative_gradient_divergence]
