# MiniLM on 500 TREC questions. docs/encoders.md has the commands, and studies/trec_table.py writes trec.csv.
#
# The design:
# - Four clients with skewed classes share the 300 training questions. Each seed draws other clients.
# - The 200 test questions are dealt so that a client's classes repeat its training mix.
# - All methods get three rounds of one epoch. LP-FT and FedDPA-F then train on each client.
# - The main score is each client's test accuracy on its own questions. FedAvg with adapters is the baseline.
# - Two learning rates are chosen on validation data, with seed 0, from FedAvg alone: the adapters' from
#   0.001, 0.003 and 0.01, and the whole encoder's from 0.00003, 0.0001 and 0.0003. Nothing else is tuned.
experiment:
  data:
    source: trec.csv
    text: question
    label: label
    split: {column: part, val: 0}
    partition: {name: dirichlet, clients: 4, alpha: 0.5, min_samples: 30}
  model: {name: hf, backbone: sentence-transformers/all-MiniLM-L6-v2}
  rounds: 3
  train: {optimizer: adamw, lr: 0.01, batch_size: 8, max_grad_norm: 1}
  eval: {every: 0}
methods:
  FedAvg: {}
  Local: {set: {algorithm: local}}
  FedPer: {set: {algorithm: fedper}}
  FedAvg + LP-FT:
    set: {personalize: {name: lp_ft, epochs: 3, lp_epochs: 2, optimizer: adamw, lr: 0.01}}
  FedDPA-F: {set: {algorithm: feddpa_f}}
  FedAvg, whole encoder: {set: {model.train: whole, train.lr: 0.0001}}
seeds: [1, 2, 3]
repartition: true
columns: [test/local, test/global, test/central]
