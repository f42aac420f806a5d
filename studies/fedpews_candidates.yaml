# What the FedPeWS paper leaves unsaid, one guess at a time: could any of them give its 91% on the clusters?
experiment:
  data:
    source: {name: fedpews_clusters, samples: 3200}
    partition: {name: classes, assign: [[0], [1], [2], [3]]}
  model: {name: mlp, hidden: [32, 64, 128, 32]}
  rounds: 500
  train: {batch_size: 32, lr: 0.01}
  eval: {every: 5}
methods:
  FedAvg, late decay: {set: &decay {train.schedule: {name: steps, after: [300]}}}
  FedPeWS, late decay: {set: {<<: *decay, algorithm: &pews {name: fedpews, warmup_rounds: 50, diversity: 0}}}
  FedAvg, momentum: {set: &momentum {train.momentum: 0.9, train.lr: 0.001}}
  FedPeWS, momentum: {set: {<<: *momentum, algorithm: *pews}}
  FedAvg, He: {set: &he {model.init: he}}
  FedPeWS, He: {set: {<<: *he, algorithm: *pews}}
  FedAvg, 4 steps: {set: &steps {train.batch_size: 180}}
  FedPeWS, 4 steps: {set: {<<: *steps, algorithm: *pews}}
seeds: [1, 2, 3, 4, 5]
columns: [test/pooled]
