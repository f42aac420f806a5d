# Does FedPeWS beat FedAvg in the example?
# These seeds played no part in choosing the example's settings.
experiment: ../../examples/fedpews.yaml
methods:
  FedAvg: {set: {algorithm: fedavg}}
  FedPeWS: {}
seeds: [11, 12, 13, 14, 15]
repartition: true
columns: [test/pooled]
