# What the FedPFT studies in this folder share. Each of them divides CIFAR-10 among the clients in another way.
#
# The design:
# - There are 20 clients. Each has 200 training, 50 validation and about 200 test images, at their full size.
# - The network is the paper's ResNet-8, at a quarter of its width.
# - Every method trains for 5 epochs in a round. The paper divides FedPFT's as 4 + 1 or as 3 + 2. These studies have far
#   fewer rounds, so they take 3 + 2, which trains the body more.
# - The rates are chosen by local validation accuracy, with seed 0. Every grid starts with three values. If a winner is
#   at an edge, that grid grows by one value. FedPFT also chooses whether its module trains in the first phase.
# - The main score is the local test accuracy after the last round. The main comparison is FedPFT against the best of
#   the other methods.
data:
  source: cifar10
  subsample: {train: 12500}  # so that a client gets four test images for every five others
  split: {val: 0.2}
model: {name: resnet8, width: 16}
rounds: 40
train: {epochs: 5, batch_size: 50, momentum: 0.9}
eval: {every: 5, panel: 2}
