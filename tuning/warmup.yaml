# FedPeWS: the length of the warmup against the weight of the diversity loss. The report has the heat map.
# To scale up: data.source.samples=32000 train.lr=0.001 rounds=500 is the paper's size.
experiment: ../examples/fedpews.yaml
methods:
  fedavg: {set: {algorithm: fedavg}}
  fedpews:
    space:
      algorithm.warmup_rounds: {grid: [10, 25, 50]}
      algorithm.diversity: {grid: [0, 1, 5]}
