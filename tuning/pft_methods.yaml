# Every personalizer against the others, each with the same search. All start from one federated stage.
# To scale up: name your own experiment, and add each method's own option (personalize.mu, ...) to its space.
experiment: ../examples/quickstart.yaml
metric: val/average
space:
  personalize.lr: {grid: [0.0003, 0.001, 0.003, 0.01, 0.03]}
methods: [ft, lp, lp_ft, proximal_ft, sparse_ft, soup_ft, lss_ft, lora, adapter]
