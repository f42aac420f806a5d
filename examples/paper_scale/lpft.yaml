# LP-FT at the paper's size, for GPUs: all of CIFAR-10 over 50 clients, each with its own corruption.
# The 50 clients and the 15 epochs are the paper's. The network, rounds and learning rates are rayfl's choices.
data:
  source: cifar10
  partition: {name: iid, clients: 50}
  shift: corruptions
model: {name: resnet18, stem: cifar}
rounds: 200
train: {epochs: 1, batch_size: 128, lr: 0.05, momentum: 0.9}
eval: {diagnostics: [distortion, epochs]}
personalize: [ft, proximal_ft, soup_ft, sparse_ft, lss_ft, lp_ft, lp, lora, adapter]
runtime: {gpus_per_actor: 1}
