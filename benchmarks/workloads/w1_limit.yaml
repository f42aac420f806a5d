# W1's arithmetic with no clients to keep apart: each process trains one model on 3,000 samples, in large batches.
data:
  source: fashion_mnist
  partition: {name: iid, clients: 20}
  split: {val: 0}
model: {name: mlp, hidden: [200, 200]}
rounds: 100
clients_per_round: 2
train: {epochs: 1, batch_size: 250, lr: 0.05}
eval: {every: 0}
