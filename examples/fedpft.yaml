# FedPFT with half the clients in each round, and four clients that join only after the rounds. Needs no download.
# `adapt` then trains only the prompts. That refreshes stale prompts, and gives the new clients their own.
# To compare, add: algorithm=fedavg personalize=null eval.diagnostics=mismatch
data:
  source: digits
  partition: {name: dirichlet_mix, clients: 20, alpha: 0.1}
  shift: domains
model: {name: cnn, channels: [16, 32], hidden: [64], norm: batch}
algorithm: {name: fedpft, prompts: 10, align_epochs: 4, align_module: false}
rounds: 60
participation: 0.5
new_clients: 4
train: {epochs: 1, batch_size: 16, lr: 0.05, momentum: 0.9}
eval: {every: 5, diagnostics: [mismatch, cosine, gradient_divergence, attention, tsne]}
personalize: {name: adapt, lr: 0.1}
