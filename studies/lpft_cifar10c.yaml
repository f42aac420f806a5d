# LP-FT against the other personalizers, on CIFAR-10 with another corruption for each client.
experiment:
  data:
    source: cifar10
    subsample: {train: 5000, test: 2000}
    partition: {name: iid, clients: 20}
    shift: corruptions
    split: {val: 0.2}  # 200 training, 50 validation and 100 test images each
  model: {name: cnn, channels: [8, 16], hidden: [64]}
  rounds: 80
  train: {batch_size: 25, lr: 0.02, momentum: 0.9}
  eval: {every: 20, diagnostics: distortion}
methods:
  FT: {set: {personalize: ft}, space: &rates {personalize.lr: {grid: [0.0001, 0.001, 0.01]}}}
  Proximal FT: {set: {personalize: proximal_ft}, space: *rates}
  Soup FT: {set: {personalize: soup_ft}, space: *rates}
  Sparse FT: {set: {personalize: sparse_ft}, space: *rates}
  LSS FT: {set: {personalize: lss_ft}, space: *rates}
  LP-FT: {set: {personalize: lp_ft}, space: *rates}
  LP-FT, one rate: {set: {personalize: {name: lp_ft, lp_lr: null}}, space: *rates}
  LP: {set: {personalize: lp}, space: *rates}
  LoRA: {set: {personalize: lora}, space: *rates}
  Adapter: {set: {personalize: adapter}, space: *rates}
  FedAvg: {}
columns: [test/global, test/local, test/worst, test/overall, test/relative_distortion]
