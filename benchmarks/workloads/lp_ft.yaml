# After a short FedAvg, LP-FT on each of 100 clients, and each of those models scored on every client.
data:
  source: fashion_mnist
  subsample: {train: 12000, test: 4000}
  partition: {name: iid, clients: 100}  # 120 training and 40 test samples each
  split: {val: 0}
model: lenet
rounds: 20
clients_per_round: 4
train: {epochs: 2, batch_size: 20, lr: 0.03, momentum: 0.9}
eval: {every: 0, panel: 100}
personalize: {name: lp_ft, epochs: 15, lp_epochs: 5, lr: 0.01, lp_lr: 0.01, momentum: 0.9}
