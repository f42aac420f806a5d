# FedPeWS at the paper's largest size, for GPUs: CIFAR-10 and MNIST as 20 classes, over 200 clients.
data:
  source: {name: join, members: [cifar10, mnist], labels: stacked}
  subsample: {train: 400, test: 200, per_class: true}
  resize: 32
  partition: {name: dirichlet, clients: 200, alpha: 0.5}
model: {name: cnn, channels: [32, 64, 128], hidden: []}
algorithm:
  name: fedpews
  base: {name: fedavg, weighting: uniform}
  warmup_rounds: 25
  diversity: 0.5
rounds: 500
participation: 0.1
train: {batch_size: 64, lr: 0.01, schedule: {name: steps, after: [200, 400]}}
eval: {every: 5}
runtime: {gpus_per_actor: 1}
