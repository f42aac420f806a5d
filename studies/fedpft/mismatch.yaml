# How good are each method's features, and how well do they fit its head?
# These are the runs of alpha_0.5.yaml, with the settings that won there.
experiment: experiment.yaml
settings:
  α = 0.5: {data.partition: {name: dirichlet_mix, clients: 20, samples: 250, alpha: 0.5}, eval.diagnostics: mismatch}
methods:
  FedPFT: {set: {algorithm: {name: fedpft, align_epochs: 3, align_module: false}, train.epochs: 2, train.lr: 0.64}}
  FedAvg: {set: {train.lr: 0.64}}
  FedPer: {set: {algorithm: fedper, train.lr: 0.0025}}
seeds: [1, 2, 3, 4, 5]
repartition: true
columns: [test/mismatch, test/local, test/probe, test/match]
