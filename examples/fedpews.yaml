# FedPeWS on the paper's interleaved clusters. Each of the four clients has one class. Needs no download.
# Accuracy stays near chance during the warmup, and jumps when the warmup ends. To compare, add: algorithm=fedavg
data:
  source: {name: fedpews_clusters, samples: 3200}
  partition: {name: classes, assign: [[0], [1], [2], [3]]}
model: {name: mlp, hidden: [32, 64, 128, 32]}
algorithm: {name: fedpews, warmup_rounds: 50, diversity: 0}
rounds: 300
train: {batch_size: 32, lr: 0.01}
eval: {every: 5, diagnostics: {name: activations, curve: true}}
engine: {cohort_size: 4}
