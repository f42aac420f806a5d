# W1 with clients of unequal size, and momentum.
data:
  source: fashion_mnist
  partition: {name: dirichlet, clients: 1000, alpha: 0.3}  # 60 samples on average
  split: {val: 0}
model: {name: mlp, hidden: [200, 200]}
rounds: 60
clients_per_round: 100
train: {epochs: 1, batch_size: 10, lr: 0.01, momentum: 0.9}
eval: {every: 0}
