# The leaderboard under feature shift. experiment.yaml has the design.
experiment: experiment.yaml
settings:
  Feature shift: {data.partition: {name: iid, clients: 40}, data.shift: domains}
seeds: [1, 2, 3, 4, 5]
repartition: true
baseline: FedAvg + FT
columns: [test/local, test/c_std, training/bytes_up]
methods:
  FedAvg: {set: {algorithm: fedavg}, space: {train.lr: {grid: [0.1, 0.2, 0.4]}}}
  FedAvg + FT:
    set: {algorithm: fedavg, personalize: ft}
    space: {train.lr: {grid: [0.2, 0.4, 0.8]}, personalize.lr: {grid: [0.0003, 0.001, 0.003, 0.01, 0.03]}}
  FedAvg + LP-FT:
    set: {algorithm: fedavg, personalize: lp_ft}
    space: {train.lr: {grid: [0.1, 0.2, 0.4, 0.8]}, personalize.lr: {grid: [0.0003, 0.001, 0.003, 0.01, 0.03]}}
  FedAvg + prior:
    set: {algorithm: fedavg, personalize: prior}
    space: {train.lr: {grid: [0.2, 0.4, 0.8]}, personalize.smoothing: {grid: [0.05, 0.5, 5]}}
  FedAvg + kNN-Per:
    set: {algorithm: fedavg, personalize: knn_per}
    space: {train.lr: {grid: [0.2, 0.4, 0.8]}, personalize.share: {grid: [0.25, 0.5, 0.75]}}
  FedAvg + FedTHE:
    set: {algorithm: fedavg, personalize: fedthe}
    space: {train.lr: {grid: [0.1, 0.2, 0.4]}, personalize.lr: {grid: [0.003, 0.01, 0.03, 0.1]}}
  Local: {set: {algorithm: local}, space: {train.lr: {grid: [0.025, 0.05, 0.1]}}}
  Centralized: {set: {algorithm: centralized}, space: {train.lr: {grid: [0.1, 0.2, 0.4]}}}
  FedProx:
    set: {algorithm: fedprox}
    space: {train.lr: {grid: [0.2, 0.4, 0.8]}, algorithm.mu: {grid: [0.0001, 0.001, 0.01, 0.1]}}
  FedAvgM:
    set: {algorithm: fedavgm}
    space: {train.lr: {grid: [0.05, 0.1, 0.2]}, algorithm.server.momentum: {grid: [0.3, 0.6, 0.8, 0.9]}}
  FedAdagrad:
    set: {algorithm: fedadagrad}
    space: {train.lr: {grid: [0.1, 0.2, 0.4, 0.8]}, algorithm.server.lr: {grid: [0.03, 0.1, 0.3, 1]}}
  FedAdam:
    set: {algorithm: fedadam}
    space: {train.lr: {grid: [0.05, 0.1, 0.2]}, algorithm.server.lr: {grid: [0.003, 0.01, 0.03, 0.1]}}
  FedYogi:
    set: {algorithm: fedyogi}
    space: {train.lr: {grid: [0.1, 0.2, 0.4, 0.8]}, algorithm.server.lr: {grid: [0.003, 0.01, 0.03, 0.1]}}
  SCAFFOLD: {set: {algorithm: scaffold}, space: {train.lr: {grid: [0.05, 0.1, 0.2]}}}
  FedNova: {set: {algorithm: fednova}, space: {train.lr: {grid: [0.2, 0.4, 0.8]}}}
  MOON:
    set: {algorithm: moon}
    space: {train.lr: {grid: [0.1, 0.2, 0.4, 0.8]}, algorithm.mu: {grid: [0.005, 0.05, 0.5, 5, 50]}}
  FedDecorr:
    set: {algorithm: feddecorr}
    space: {train.lr: {grid: [0.2, 0.4, 0.8, 1.6]}, algorithm.decorrelation: {grid: [0.0001, 0.001, 0.01, 0.1, 1]}}
  CCVR:
    set: {algorithm: ccvr}
    space: {train.lr: {grid: [0.2, 0.4, 0.8]}, algorithm.head_lr: {grid: [0.003, 0.01, 0.03, 0.1, 0.3, 1]}}
  FedETF: {set: {algorithm: fedetf}, space: {train.lr: {grid: [0.2, 0.4, 0.8]}}}
  FedETF + ETF-FT:
    set: {algorithm: fedetf, personalize: etf_ft}
    space: {train.lr: {grid: [0.2, 0.4, 0.8, 1.6]}, personalize.lr: {grid: [0.0005, 0.005, 0.05, 0.5]}}
  FedFA:
    set: {algorithm: fedfa}
    space:
      train.lr: {grid: [0.05, 0.1, 0.2, 0.4]}
      algorithm.alignment: {grid: [1.0e-06, 1.0e-05, 0.0001, 0.001, 0.01, 0.1, 1]}
  FedDyn:
    set: {algorithm: feddyn}
    space: {train.lr: {grid: [0.05, 0.1, 0.2, 0.4, 0.8]}, algorithm.alpha: {grid: [0.001, 0.01, 0.1, 1]}}
  FedLC:
    set: {algorithm: fedlc}
    space: {train.lr: {grid: [0.2, 0.4, 0.8]}, algorithm.calibration: {grid: [0.3, 1, 3]}}
  FedFN: {set: {algorithm: fedfn}, space: {train.lr: {grid: [0.4, 0.8, 1.6]}}}
  SphereFed:
    set: {algorithm: spherefed}
    space: {train.lr: {grid: [3.2, 6.4, 12.8]}, algorithm.ridge: {grid: [1.0e-05, 0.001, 0.1, 10]}}
  FedDr+:
    set: {algorithm: feddr_plus}
    space: {train.lr: {grid: [0.8, 1.6, 3.2]}, algorithm.alignment: {grid: [0.5, 0.7, 0.9, 0.99]}}
  FedUV:
    set: {algorithm: feduv}
    space: {train.lr: {grid: [0.2, 0.4, 0.8]}, algorithm.variance: {grid: [0.25, 2.5, 25]}}
  FedIIR:
    set: {algorithm: fediir}
    space: {train.lr: {grid: [0.2, 0.4, 0.8]}, algorithm.alignment: {grid: [1.0e-05, 0.0001, 0.001, 0.01]}}
  FedPM: {set: {algorithm: fedpm}, space: {train.lr: {grid: [0.2, 0.4, 0.8]}}}
  FedBABU: {set: {algorithm: fedbabu}, space: {train.lr: {grid: [0.8, 1.6, 3.2]}}}
  FedBABU + FT:
    set: {algorithm: fedbabu, personalize: ft}
    space:
      train.lr: {grid: [0.2, 0.4, 0.8, 1.6, 3.2]}
      personalize.lr: {grid: [3.0e-06, 1.0e-05, 3.0e-05, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03]}
  FedPeWS:
    set: {algorithm: fedpews}
    space: {train.lr: {grid: [0.4, 0.8, 1.6]}, algorithm.warmup_share: {grid: [0.1, 0.2, 0.4]}}
  FedPeWS-Fixed:
    set: {algorithm: {name: fedpews_fixed, dense: [body.0, body.4]}}
    space: {train.lr: {grid: [0.1, 0.2, 0.4, 0.8]}, algorithm.warmup_share: {grid: [0.02, 0.05, 0.1, 0.2, 0.4]}}
  Per-FedAvg:
    set: {algorithm: per_fedavg}
    space: {train.lr: {grid: [0.025, 0.05, 0.1]}, algorithm.meta_rate: {grid: [0.1, 0.3, 1, 3, 10, 30]}}
  FedPer: {set: {algorithm: fedper}, space: {train.lr: {grid: [0.1, 0.2, 0.4]}}}
  FedRep:
    set: {algorithm: fedrep}
    space: {train.lr: {grid: [0.025, 0.05, 0.1]}, algorithm.head_epochs: {grid: [2, 4, 8, 16]}}
  FedBN: {set: {algorithm: fedbn}, space: {train.lr: {grid: [0.2, 0.4, 0.8]}}}
  FedRoD: {set: {algorithm: fedrod}, space: {train.lr: {grid: [0.1, 0.2, 0.4]}}}
  FedPAC:
    set: {algorithm: fedpac}
    space: {train.lr: {grid: [0.05, 0.1, 0.2, 0.4]}, algorithm.alignment: {grid: [0.01, 0.1, 1, 10]}}
  GPFL:
    set: {algorithm: gpfl}
    space: {train.lr: {grid: [0.05, 0.1, 0.2, 0.4]}, algorithm.decay: {grid: [0.01, 0.1, 1, 10, 100]}}
  FedSelect:
    set: {algorithm: fedselect}
    space: {train.lr: {grid: [0.025, 0.05, 0.1]}, algorithm.limit: {grid: [0.2, 0.4, 0.8, 1]}}
  Ditto: {set: {algorithm: ditto}, space: {train.lr: {grid: [0.05, 0.1, 0.2]}, algorithm.pull: {grid: [0.3, 1, 3]}}}
  pFedMe:
    set: {algorithm: pfedme}
    space: {train.lr: {grid: [0.05, 0.1, 0.2]}, algorithm.inner_lr: {grid: [0.003, 0.01, 0.03]}}
  FedALA:
    set: {algorithm: fedala}
    space: {train.lr: {grid: [0.1, 0.2, 0.4, 0.8]}, algorithm.mixing_lr: {grid: [0.01, 0.1, 1, 10]}}
  pFedSD:
    set: {algorithm: pfedsd}
    space: {train.lr: {grid: [0.05, 0.1, 0.2]}, algorithm.distillation: {grid: [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3]}}
  LG-FedAvg: {set: {algorithm: lg_fedavg}, space: {train.lr: {grid: [0.025, 0.05, 0.1]}}}
  APFL:
    set: {algorithm: apfl}
    space: {train.lr: {grid: [0.1, 0.2, 0.4]}, algorithm.share: {grid: [0, 0.1, 0.25, 0.5, 0.75]}}
  FedProto:
    set: {algorithm: fedproto}
    space: {train.lr: {grid: [0.1, 0.2, 0.4]}, algorithm.alignment: {grid: [0.01, 0.1, 1, 10]}}
  IFCA: {set: {algorithm: ifca}, space: {train.lr: {grid: [0.1, 0.2, 0.4]}, algorithm.models: {grid: [2, 3, 5]}}}
  FedEM:
    set: {algorithm: fedem}
    space: {train.lr: {grid: [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4]}, algorithm.models: {grid: [2, 3, 5, 8, 12, 20]}}
  FedRC:
    set: {algorithm: fedrc}
    space: {train.lr: {grid: [0.4, 0.8, 1.6, 3.2]}, algorithm.models: {grid: [2, 3, 5, 8, 12, 20]}}
  FedPFT:
    set: {algorithm: fedpft}
    space: {train.lr: {grid: [0.1, 0.2, 0.4]}, algorithm.prompt_rate: {grid: [0.1, 1, 10]}}
  FedPFT-MoCo: {set: {algorithm: fedpft_moco, train.lr: 0.2, algorithm.prompt_rate: 1}}
  FedPFT-Adapter: {set: {algorithm: fedpft_adapter}, space: {train.lr: {grid: [0.05, 0.1, 0.2]}}}
