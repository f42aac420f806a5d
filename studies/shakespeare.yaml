# A character LSTM on Shakespeare, with a client for each speaker. docs/text.md has the commands.
#
# The design:
# - Each speaker's first 70% of text is trained on, the next 10% validates, and the last 20% is the test.
# - Local and FedAvg make as many passes over the text: 10 epochs, or 100 rounds of a tenth of the speakers.
# - Learning rates are chosen on validation data with one seed. The test scores are from three other seeds.
# - studies/shakespeare_bigram.py gives the floor, on the same split.
experiment:
  data:
    source: {name: text, path: shakespeare.txt, by: speaker, min_characters: 2000}
    split: {val: 0.1, test: 0.2, order: position}
  model: {name: lstm, embedding: 16, hidden: 128, layers: 1}
  rounds: 100
  clients_per_round: 10
  train: {lr: 4, batch_size: 8, max_grad_norm: 1}
  eval: {every: 0, panel: 5}
methods:
  FedAvg:
    space: {train.lr: {grid: [4, 8, 16]}}
  Local:
    set: {algorithm: local, rounds: 10, clients_per_round: 99}
    space: {train.lr: {grid: [2, 4, 8]}}
  FedAvg + FT:
    set: {personalize: {name: ft, epochs: 1}}
    space: {train.lr: {grid: [4, 8, 16]}, personalize.lr: {grid: [0.1, 0.3, 1]}}
seeds: [1, 2, 3]
columns: [test/local, test/global, test/pooled_perplexity]
