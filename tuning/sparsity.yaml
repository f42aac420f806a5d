# Two kinds of sparsity: the share of weights that Sparse FT freezes, and of neurons that FedPeWS drops.
# To scale up: use a larger model, where both matter more, and search the learning rates beside them.
experiment: ../examples/quickstart.yaml
metric: val/average
methods:
  fedavg: {}
  sparse_ft:
    set: {personalize: sparse_ft}
    space: {personalize.sparsity: {grid: [0, 0.5, 0.8, 0.9, 0.99]}}
  fedpews:
    set: {algorithm: {name: fedpews, warmup_share: 0.2}}
    space: {algorithm.sparsity: {grid: [0.1, 0.3, 0.5, 0.7, 0.9]}}
