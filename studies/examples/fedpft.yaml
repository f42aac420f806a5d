# Does FedPFT beat FedAvg in the example, and leave less mismatch?
# These seeds played no part in choosing the example's settings.
experiment: ../../examples/fedpft.yaml
methods:
  FedAvg: {set: {algorithm: fedavg, personalize: null}}
  FedPFT: {set: {personalize: null}}
settings:
  Digits: {eval.diagnostics: mismatch}
seeds: [11, 12, 13, 14, 15]
repartition: true
columns: [test/local, test/mismatch]
