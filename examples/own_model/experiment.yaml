# Your own network, under FedBN: each client keeps its BatchNorm layers to itself.
data:
  source: digits
  partition: {name: iid, clients: 10}
  shift: domains
model: {name: ./net.py:Net, head: classifier, width: 24}
algorithm: fedbn
rounds: 40
train: {batch_size: 16, lr: 0.05, momentum: 0.9}
personalize: lp_ft
