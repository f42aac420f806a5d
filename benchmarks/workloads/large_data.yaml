# benchmarks/large_data.py gives the source: colour images of 64x64 pixels. The rounds read a third of them.
data:
  partition: {name: iid, clients: 1000}
  split: {val: 0, test: 0.05}
model: {name: cnn, channels: [8, 16], hidden: [64]}
rounds: 35
clients_per_round: 10
train: {epochs: 1, batch_size: 20, lr: 0.05}
eval: {every: 0, clients: 10}
runtime: {backend: local, gpus_per_actor: 0}
report: false
