experiment:
  data:
    source: fashion_mnist
    subsample: 12000
    partition: {name: dirichlet, clients: 40}
  model: mlp
  rounds: 300
  participation: 0.25
  eval: {every: 10}
  early_stopping: {metric: val/local, patience: 5}
methods:
  FedAvg: {}
  Local: {set: {algorithm: local}}
  FedPer: {set: {algorithm: fedper}}
  Ditto: {set: {algorithm: ditto}}
  LP-FT: {set: {personalize: lp_ft}}
settings:
  "α = 0.1": {data.partition.alpha: 0.1}
  "α = 0.5": {data.partition.alpha: 0.5}
  "α = 5": {data.partition.alpha: 5}
space:
  train.lr: {grid: [0.03, 0.1, 0.3]}
seeds: [1, 2, 3]
repartition: true
