# FedPeWS's diversity by the length of its warmup, with two clients on the clusters.
#
# The design:
# - The experiment is the last setting of fedpews_two_clients.yaml. The paper's own grid is on images.
# - Nothing is tuned. Each cell is compared with FedAvg by the pooled test accuracy after the last round.
experiment:
  data:
    source: {name: fedpews_clusters, samples: 3200}
    partition: {name: classes, assign: [[0, 2], [1, 3]]}
    split: {val: 0}
  model: {name: mlp, hidden: [32, 64, 128, 32]}
  rounds: 500
  train: {batch_size: 8, lr: 0.01}
  eval: {every: 25}
methods:
  FedAvg: {set: {algorithm: &base {name: fedavg, server: {lr: 0.1}}}}
  λ = 0: {set: {algorithm: {name: fedpews, base: *base, diversity: 0}}}
  λ = 1: {set: {algorithm: {name: fedpews, base: *base, diversity: 1}}}
  λ = 10: {set: {algorithm: {name: fedpews, base: *base, diversity: 10}}}
settings:
  Warmup 10%: {algorithm.warmup_share: 0.1}
  Warmup 20%: {algorithm.warmup_share: 0.2}
  Warmup 40%: {algorithm.warmup_share: 0.4}
seeds: [1, 2, 3, 4, 5]
repartition: true
columns: [test/pooled]
