# Logistic regression at four hospitals, with FLamby's optimizer settings and no tuning. See docs/clinical.md.
experiment: ../examples/heart.yaml
methods:
  FedAvg: {}
  Centralized: {set: {algorithm: centralized}}
  Local: {set: {algorithm: local}}
  FedAvg + FT: {set: {personalize: ft}}
settings:
  Scaled at each hospital: {data.scaling: client}
  Pooled scaling: {data.scaling: pooled}
seeds: [1, 2, 3, 4, 5]
columns: [test/local, test/pooled]
