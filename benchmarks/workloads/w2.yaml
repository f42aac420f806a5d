# A small convolutional network.
data:
  source: fashion_mnist
  partition: {name: iid, clients: 200}  # 300 samples each
  split: {val: 0}
model: lenet
rounds: 20
clients_per_round: 40
train: {epochs: 1, batch_size: 20, lr: 0.05}
eval: {every: 0}
