# FedPFT against its baselines and controls, under moderate label skew. experiment.yaml has the design.
experiment: experiment.yaml
settings:
  α = 0.5: {data.partition: {name: dirichlet_mix, clients: 20, samples: 250, alpha: 0.5}}
methods:
  FedPFT:
    set: {algorithm: {name: fedpft, align_epochs: 3}, train.epochs: 2}
    space: {train.lr: {grid: [0.01, 0.04, 0.16, 0.64, 2.56]}, algorithm.align_module: {grid: [true, false]}}
  FedAvg + FT:
    set: {personalize: ft}
    space: {train.lr: {grid: [0.000625, 0.0025, 0.01, 0.04, 0.16]}, personalize.lr: {grid: [0.00025, 0.001, 0.004, 0.016]}}
  FedAvg + prior:
    set: {personalize: prior}
    space: {train.lr: {grid: [0.000625, 0.0025, 0.01, 0.04, 0.16]}}
  FedPer:
    set: {algorithm: fedper}
    space: {train.lr: {grid: [0.000625, 0.0025, 0.01, 0.04, 0.16]}}
  FedRoD:
    set: {algorithm: fedrod}
    space: {train.lr: {grid: [0.01, 0.04, 0.16, 0.64, 2.56]}}
  FedBABU + FT:
    set: {algorithm: fedbabu, personalize: ft}
    space: {train.lr: {grid: [0.0025, 0.01, 0.04, 0.16]}, personalize.lr: {grid: [0.00025, 0.001, 0.004, 0.016]}}
  No prompts:
    set: {algorithm: {name: fedpft, align_epochs: 3, prompts: 0}, train.epochs: 2}
    space: {train.lr: {grid: [0.01, 0.04, 0.16, 0.64]}}
  Private adapter:
    set: {algorithm: {name: fedpft_adapter, align_epochs: 3}, train.epochs: 2}
    space: {train.lr: {grid: [0.0025, 0.01, 0.04, 0.16]}}
  FedAvg:
    space: {train.lr: {grid: [0.01, 0.04, 0.16, 0.64, 2.56]}}
seeds: [1, 2, 3, 4, 5]
repartition: true
columns: [test/local]
