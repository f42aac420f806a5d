# W2's rounds with MOON. The same 40 clients return in every round, so each has a previous model.
data:
  source: fashion_mnist
  subsample: {train: 12000}
  partition: {name: iid, clients: 40}  # 300 samples each
  split: {val: 0}
model: lenet
algorithm: {name: moon}
rounds: 8
clients_per_round: 40
train: {epochs: 1, batch_size: 20, lr: 0.05}
eval: {every: 0}
