# The four two-client settings of the FedPeWS paper's table, on its clusters.
#
# The design:
# - Every value is the paper's, including the diversity and the length of the warmup. Nothing is tuned.
# - The paper leaves the local work open. Here it is one epoch of plain SGD.
# - The main score is the pooled test accuracy after the last round. The other is the rounds to the paper's target.
experiment:
  data:
    source: fedpews_clusters
    partition: {name: classes, assign: [[0, 2], [1, 3]]}
    split: {val: 0}
  model: {name: mlp, hidden: [32, 64, 128, 32]}
  train: {batch_size: 32, lr: 0.001}
  eval: {every: 2}
methods:
  FedAvg: {}
  FedPeWS: {set: {algorithm: fedpews}}
settings:
  32K, server rate 1:
    {rounds: 200, eval.target: 0.99, algorithm.warmup_rounds: 25, algorithm.diversity: 5}
  32K, server rate 0.5:
    {rounds: 250, eval.target: 0.9, algorithm.warmup_rounds: 50, algorithm.diversity: 2,
     algorithm.server: {lr: 0.5}, algorithm.base: {name: fedavg, server: {lr: 0.5}}}
  32K, server rate 0.25:
    {rounds: 400, eval.target: 0.75, algorithm.warmup_rounds: 75, algorithm.diversity: 1,
     algorithm.server: {lr: 0.25}, algorithm.base: {name: fedavg, server: {lr: 0.25}}}
  3.2K, server rate 0.1:
    {rounds: 500, eval.target: 0.99, algorithm.warmup_rounds: 50, algorithm.diversity: 2,
     algorithm.server: {lr: 0.1}, algorithm.base: {name: fedavg, server: {lr: 0.1}},
     data.source.samples: 3200, train.batch_size: 8, train.lr: 0.01}
seeds: [1, 2, 3, 4, 5]
repartition: true
columns: [test/pooled, training/rounds_to_test_target]
