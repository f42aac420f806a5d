# W2 with a network that rayfl has never seen.
data:
  source: fashion_mnist
  partition: {name: iid, clients: 200}  # 300 samples each
  split: {val: 0}
model: ./own_cnn.py:Net
rounds: 12
clients_per_round: 40
train: {epochs: 1, batch_size: 20, lr: 0.05}
eval: {every: 0}
