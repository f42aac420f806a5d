# Do the personalizers of the demo beat FedAvg on the clients' own data?
# These seeds played no part in choosing the example's settings.
experiment: ../../examples/quickstart.yaml
methods:
  FedAvg: {}
  FT: {set: {personalize: ft}}
  LP-FT: {set: {personalize: lp_ft}}
seeds: [11, 12, 13, 14, 15]
repartition: true
columns: [test/local, test/global]
