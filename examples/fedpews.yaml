# FedPeWS on the paper's interleaved clusters. Each of the four clients has one class. Needs no download.
# Accuracy stays near chance during the warmup, and jumps when the warmup ends. To compare, add: algorithm=fedavg
data:
  source: {name: fedpews_clusters, samples: 3200}
  partition: {name: classes, assign: [[0], [1], [2], [3]]}
model: {name: mlp, hidden: [32, 64, 128, 32]}
algorithm: {name: fedpews, warmup_rounds: 50, diversity: 0}
rounds: 400
train: {batch_size: 32, lr: 0.01, schedule: {name: steps, after: [300]}}  # the late fall steadies the score
eval: {every: 5, diagnostics: {name: activations, curve: true}}
