# Accuracy against the bytes that the clients upload, for FedAvg with each compressor.
experiment:
  data:
    source: fashion_mnist
    subsample: {train: 24000}
    partition: {name: dirichlet, clients: 100, alpha: 0.5}
  model: {name: mlp, hidden: [64]}
  rounds: 150
  clients_per_round: 10
  train: {lr: 0.05}
  eval: {every: 5, panel: 10}
methods:
  Uncompressed: {}
  8 bits: {set: {compression: {name: quantize, bits: 8}}}
  4 bits: {set: {compression: {name: quantize, bits: 4}}}
  2 bits: {set: {compression: {name: quantize, bits: 2}}}
  Top 10%: {set: {compression: {name: top_k, share: 0.1}}}
  Top 1%: {set: {compression: {name: top_k, share: 0.01}}}
  Top 1%, no feedback: {set: {compression: {name: top_k, share: 0.01, error_feedback: false}}}
metric: val/pooled
columns: [test/pooled, training/bytes_up]
