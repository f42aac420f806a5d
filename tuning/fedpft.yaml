# FedPFT: the number of prompts, how five epochs split between its phases, and the module's learning rate.
# To scale up: name examples/paper_scale/fedpft.yaml as the experiment, and search train.lr too.
experiment:
  data:
    source: digits
    partition: {name: dirichlet_mix, clients: 10, alpha: 0.5}
    shift: domains
  model: {name: mlp, hidden: [64, 32]}
  rounds: 30
  train: {batch_size: 32, lr: 0.03, momentum: 0.9}
space:
  algorithm.prompts: {grid: [0, 1, 10]}
  algorithm.module_rate: {grid: [0.1, 0.5]}
methods:
  4 + 1 epochs: {set: {algorithm: {name: fedpft, align_epochs: 4}, train.epochs: 1}}
  3 + 2 epochs: {set: {algorithm: {name: fedpft, align_epochs: 3}, train.epochs: 2}}
  1 + 4 epochs: {set: {algorithm: {name: fedpft, align_epochs: 1}, train.epochs: 4}}
