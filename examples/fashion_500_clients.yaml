# 500 clients, each with its own mix of classes. 50 take part in each round. Then every client is personalized.
# Fashion-MNIST (30 MB) is downloaded on first use, unless Debian's dataset-fashion-mnist is installed.
data:
  source: fashion_mnist
  partition: {name: dirichlet, clients: 500, alpha: 0.5, min_samples: 30}
  split: {val: 0.1}  # the test samples come from the dataset's own test set
model: {name: mlp, hidden: [200, 200]}
algorithm: fedavg
rounds: 200
clients_per_round: 50
train: {epochs: 1, batch_size: 16, lr: 0.1, schedule: {name: cosine, final: 0.1}}
eval: {every: 20}
personalize: [ft, lp, lp_ft]
