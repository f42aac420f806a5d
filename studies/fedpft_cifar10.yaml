# FedPFT against its baselines and controls, on CIFAR-10 at full size: two label skews, and one feature shift.
#
# The design:
# - There are 20 clients. Each has 200 training, 50 validation and about 200 test images.
# - The network is the paper's ResNet-8, at a quarter of its width.
# - Every method trains for 5 epochs in a round. The paper divides FedPFT's as 4 + 1 or as 3 + 2. This study has far
#   fewer rounds, so it takes 3 + 2, which trains the body more.
# - The rates are chosen in each setting by local validation accuracy, with seed 0. If a winner is at an edge of its
#   grid, that grid grows by one value. FedPFT also chooses whether its module trains in the first phase.
# - The main score is the local test accuracy after the last round. The main comparison is FedPFT against the best of
#   the other methods.
experiment:
  data:
    source: cifar10
    subsample: {train: 12500}  # so that a client gets four test images for every five others
    split: {val: 0.2}
  model: {name: resnet8, width: 16}
  rounds: 40
  train: {epochs: 5, batch_size: 50, momentum: 0.9}
  eval: {every: 5, panel: 2}
settings:
  α = 0.1: {data.partition: {name: dirichlet_mix, clients: 20, samples: 250, alpha: 0.1}}
  α = 0.5: {data.partition: {name: dirichlet_mix, clients: 20, samples: 250, alpha: 0.5}}
  Five styles: {data.partition: {name: iid, clients: 20, samples: 250}, data.shift: domains}
methods:
  FedPFT:
    set: {algorithm: {name: fedpft, align_epochs: 3}, train.epochs: 2}
    space: {train.lr: {grid: [0.01, 0.04, 0.16]}, algorithm.align_module: {grid: [true, false]}}
  No prompts:
    set: {algorithm: {name: fedpft, align_epochs: 3, prompts: 0}, train.epochs: 2}
    space: {train.lr: {grid: [0.01, 0.04, 0.16]}}
  Private adapter:
    set: {algorithm: {name: fedpft_adapter, align_epochs: 3}, train.epochs: 2}
    space: {train.lr: {grid: [0.01, 0.04, 0.16]}}
  FedAvg:
    space: {train.lr: &fedavg {grid: [0.01, 0.04, 0.16]}}
  FedAvg + FT:
    set: {personalize: ft}
    space: {train.lr: *fedavg, personalize.lr: &tuning {grid: [0.001, 0.004, 0.016]}}
  FedAvg + prior:
    set: {personalize: prior}
    space: {train.lr: *fedavg}
  FedPer:
    set: {algorithm: fedper}
    space: {train.lr: {grid: [0.01, 0.04, 0.16]}}
  FedRoD:
    set: {algorithm: fedrod}
    space: {train.lr: {grid: [0.01, 0.04, 0.16]}}
  FedBABU + FT:
    set: {algorithm: fedbabu, personalize: ft}
    space: {train.lr: {grid: [0.01, 0.04, 0.16]}, personalize.lr: *tuning}
seeds: [1, 2, 3, 4, 5]
repartition: true
columns: [test/local]
