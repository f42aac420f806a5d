# W2's rounds with FedPeWS, all of them in its warmup.
data:
  source: fashion_mnist
  subsample: {train: 12000}
  partition: {name: iid, clients: 40}  # 300 samples each
  split: {val: 0}
model: lenet
algorithm: {name: fedpews, warmup_share: 1}
rounds: 6
clients_per_round: 40
train: {epochs: 1, batch_size: 20, lr: 0.05}
eval: {every: 0}
