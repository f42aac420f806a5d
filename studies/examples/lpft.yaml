# Does LP-FT keep more global accuracy than FT in the example?
# These seeds played no part in choosing the example's settings.
experiment: ../../examples/lpft.yaml
methods:
  FT: {set: {personalize: ft}}
  FT, 10 epochs: {set: {personalize: {name: ft, epochs: 10}}}
  LP-FT: {set: {personalize: lp_ft}}
  FedAvg: {}
seeds: [11, 12, 13, 14, 15]
repartition: true
columns: [test/global, test/local, test/relative_distortion]
