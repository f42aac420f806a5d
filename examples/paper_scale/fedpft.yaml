# FedPFT at the paper's size, for GPUs: 40 Dirichlet clients of 500 CIFAR-10 images, and ResNet-8.
# For the contrastive variant, add: algorithm=fedpft_moco
data:
  source: cifar10
  partition: {name: dirichlet_mix, clients: 40, alpha: 0.5, samples: 555}
  split: {val: 0.1}  # leaves 500 of each client's 555 images to train on
model: resnet8
algorithm: {name: fedpft, prompts: 10, align_epochs: 4}
rounds: 1000
train: {epochs: 1, batch_size: 100, lr: 0.1, momentum: 0.9}
eval: {every: 20, diagnostics: [mismatch, cosine, gradient_divergence, tsne]}
runtime: {gpus_per_actor: 1}
