# benchmarks/scale.py sets the population, with 20 training samples and one test sample for each client.
data:
  source: {name: synthetic, features: 32}
  partition: {name: iid}
  split: {val: 0, test: 0.05}
model: {name: mlp, hidden: [200, 200]}
rounds: 500
clients_per_round: 100
train: {epochs: 1, batch_size: 10, lr: 0.05}
eval: {every: 0, clients: 1000}
runtime: {actors: 2, gpus_per_actor: 0, state_memory_mb: 64}
