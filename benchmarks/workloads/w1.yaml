# Many tiny clients and a small MLP: the cost of a simulator's own machinery.
data:
  source: fashion_mnist
  partition: {name: iid, clients: 1000}  # 60 samples each
  split: {val: 0}
model: {name: mlp, hidden: [200, 200]}
rounds: 100
clients_per_round: 100
train: {epochs: 1, batch_size: 10, lr: 0.05}
eval: {every: 0}
