# FedPeWS with masks from a threshold on the probabilities, against the paper's random draws (null).
# Probabilities start at 0.5, so up to it a client starts dense, and above it with one neuron a layer.
# To scale up: search algorithm.mask_lr too, which sets how soon a probability crosses the threshold.
experiment: ../examples/fedpews.yaml
methods:
  fedavg: {set: {algorithm: fedavg}}
  fedpews:
    space: {algorithm.mask_threshold: {grid: [null, 0.3, 0.45, 0.5, 0.55]}}
