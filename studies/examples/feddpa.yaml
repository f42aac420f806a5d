# Does FedDPA keep more of the other tasks than FedLoRA in the example?
# These seeds played no part in choosing the example's settings.
experiment: ../../examples/feddpa.yaml
methods:
  FedLoRA: {set: {personalize: {name: mix, weight: 1}}}
  FedDPA-F: {}
  FedDPA-F, centred: {set: {personalize: {name: mix, centre: true}}}
seeds: [11, 12, 13, 14, 15]
columns: [test/global, test/local]
