# FedPeWS against FedAvg on the paper's clusters, with one class to each of four clients.
#
# The design:
# - The rounds, the warmup and the diversity are the paper's. There are a tenth of its samples, at ten times its rate.
# - Nothing is tuned. The main score is the pooled test accuracy after the last round.
experiment:
  data:
    source: {name: fedpews_clusters, samples: 3200}
    partition: {name: classes, assign: [[0], [1], [2], [3]]}
  model: {name: mlp, hidden: [32, 64, 128, 32]}
  rounds: 500
  train: {batch_size: 32, lr: 0.01}
  eval: {every: 5, target: 0.75, diagnostics: activations}
methods:
  FedAvg: {}
  FedPeWS: {set: {algorithm: {name: fedpews, warmup_rounds: 50, diversity: 0}}}
  FedPeWS-Fixed: {set: {algorithm: {name: fedpews_fixed, warmup_rounds: 50}}}
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
repartition: true
columns: [test/pooled, training/rounds_to_test_target, test/own_activation, test/own_neurons, training/bytes_up]
