# docs/leaderboard.md has the results. Each algorithm tries the same six rates, and draws its other options.
experiment:
  data:
    source: fashion_mnist
    subsample: {train: 8000}
    resize: 14
    partition: {name: dirichlet, clients: 100, alpha: 0.3}
    split: {val: 0.25}  # on average 60 training, 20 validation and 100 test images each
  model: {name: cnn, channels: [8, 16], hidden: [100], norm: batch}
  rounds: 100
  participation: 0.2
  train: {epochs: 1, batch_size: 16}
  eval: {every: 0, panel: 2}
  engine: {cohort_size: 20}
space:
  train.lr: {grid: [0.025, 0.05, 0.1, 0.2, 0.4, 0.8]}
trials: 6
seeds: [1, 2, 3]
columns: [test/local, test/pooled, test/c_std, training/bytes_up]
methods:
  FedAvg: {set: {algorithm: fedavg}, space: default}
  Local: {set: {algorithm: local}, space: default}
  Centralized: {set: {algorithm: centralized}, space: default}
  FedProx: {set: {algorithm: fedprox}, space: default}
  FedAvgM: {set: {algorithm: fedavgm}, space: default}
  FedAdagrad: {set: {algorithm: fedadagrad}, space: default}
  FedAdam: {set: {algorithm: fedadam}, space: default}
  FedYogi: {set: {algorithm: fedyogi}, space: default}
  SCAFFOLD: {set: {algorithm: scaffold}, space: default}
  FedNova: {set: {algorithm: fednova}, space: default}
  MOON: {set: {algorithm: moon}, space: default}
  FedDecorr: {set: {algorithm: feddecorr}, space: default}
  CCVR: {set: {algorithm: ccvr}, space: default}
  FedETF: {set: {algorithm: fedetf}, space: default}
  FedFA: {set: {algorithm: fedfa}, space: default}
  FedBABU: {set: {algorithm: fedbabu}, space: default}
  FedPeWS: {set: {algorithm: fedpews}, space: default}
  FedPeWS-Fixed: {set: {algorithm: {name: fedpews_fixed, dense: [body.0, body.4]}}, space: default}
  FedAvg + FT: {set: {algorithm: fedavg, personalize: ft}, space: default}
  FedAvg + LP-FT: {set: {algorithm: fedavg, personalize: {name: lp_ft, lp_lr: 0.01}}, space: default}
  FedBABU + FT: {set: {algorithm: fedbabu, personalize: ft}, space: default}
  FedETF + ETF-FT: {set: {algorithm: fedetf, personalize: etf_ft}, space: default}
  Per-FedAvg: {set: {algorithm: per_fedavg}, space: default}
  FedPer: {set: {algorithm: fedper}, space: default}
  FedRep: {set: {algorithm: fedrep}, space: default}
  FedBN: {set: {algorithm: fedbn}, space: default}
  FedRoD: {set: {algorithm: fedrod}, space: default}
  FedPAC: {set: {algorithm: fedpac}, space: default}
  GPFL: {set: {algorithm: gpfl}, space: default}
  FedSelect: {set: {algorithm: fedselect}, space: default}
  Ditto: {set: {algorithm: ditto}, space: default}
  pFedMe: {set: {algorithm: pfedme}, space: default}
  FedALA: {set: {algorithm: fedala}, space: default}
  pFedSD: {set: {algorithm: pfedsd}, space: default}
  FedPFT: {set: {algorithm: fedpft}, space: default}
  FedPFT-MoCo: {set: {algorithm: fedpft_moco}, space: default}
  FedPFT-Adapter: {set: {algorithm: fedpft_adapter}, space: default}
