# W1 with SCAFFOLD, for long enough that rayfl writes checkpoints of the states.
data:
  source: fashion_mnist
  partition: {name: iid, clients: 1000}  # 60 samples each
  split: {val: 0}
model: {name: mlp, hidden: [200, 200]}
algorithm: {name: scaffold}
rounds: 600
clients_per_round: 100
train: {epochs: 1, batch_size: 10, lr: 0.05}
eval: {every: 0}
