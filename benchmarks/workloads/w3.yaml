# A network whose convolutions fill a core by themselves.
data:
  source: cifar10
  subsample: {train: 20000, test: 2000}
  partition: {name: iid, clients: 40}  # 500 samples each
  split: {val: 0}
model: resnet8
rounds: 6
clients_per_round: 10
train: {epochs: 1, batch_size: 100, lr: 0.05}
eval: {every: 0}
