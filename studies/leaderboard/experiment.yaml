# What the leaderboard's studies share. docs/leaderboard.md has the results.
#
# The design:
# - There are 40 clients. On average, each has 150 training, 50 validation and 250 test images.
# - Under label skew, Dirichlet(0.3) divides the classes. Under feature shift, the classes are divided evenly, and
#   each client's images have one of five styles.
# - Every method is tuned in each setting, by local validation accuracy with seed 0. It tries every pair of a learning
#   rate and a value of its main option, if it has one. The winners then run on five new seeds.
# - Every grid starts with three values. The middle rate is the best of a pilot, on the same validation data, with the
#   method's default options.
# - If a winner is at an edge, that grid grows by one value, unless the option has no further value.
# - FedPFT-MoCo is the slowest by far. It takes FedPFT's rate and option.
# - The main score is the local test accuracy after the last round. The main comparison is with FedAvg + FT.
data:
  source: fashion_mnist
  subsample: {train: 8000}
  resize: 14
  split: {val: 0.25}
model: {name: cnn, channels: [8, 16], hidden: [100], norm: batch}
rounds: 50
participation: 0.25
train: {epochs: 1, batch_size: 32}
eval: {every: 0, panel: 2}
