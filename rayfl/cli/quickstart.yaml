# FedAvg, then fine-tuning and LP-FT on every client. Needs no download.
data:
  source: digits
  partition: {name: dirichlet, clients: 30, alpha: 0.1}  # most clients see only a few of the digits
  shift: domains  # five image styles, so clients differ in inputs as well as labels
  split: {val: 0.1, test: 0.2}
model: {name: mlp, hidden: [200, 200]}
algorithm: fedavg
rounds: 100
participation: 0.5
train: {epochs: 1, batch_size: 16, lr: 0.1}
eval: {every: 10}
personalize: [ft, lp_ft]
