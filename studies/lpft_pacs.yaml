# LP-FT on PACS, with a pretrained ResNet-18. docs/lpft.md says what pacs.parquet holds.
#
# The design:
# - Each of the four domains is a client, with 320 training, 80 validation and 400 test images.
# - The file says which client holds each image, so all seeds have the same clients.
# - The rounds use Adam at 0.0005, as the authors' earlier code does. They are not tuned.
# - Each personalizer's rate is chosen by local validation accuracy, with seed 0. If the winner is at an edge of its
#   grid, that grid grows by one value.
# - The main score is the global test accuracy, and the main comparison is LP-FT against FT.
# - "FT, 10 epochs" trains the body for as long as LP-FT does. "Statistics alone" changes only BatchNorm's statistics.
experiment:
  data:
    source: pacs.parquet
    input: image
    label: label
    client: domain
    resize: 64
    split: {val: 0.1, test: 0.5, stratify: true}
  model: {name: timm, backbone: resnet18.a1_in1k}
  rounds: 12
  train: {optimizer: adam, lr: 0.0005, batch_size: 32}
  eval: {every: 0, diagnostics: distortion}
methods:
  FT: {set: {personalize: ft}, space: &rates {personalize.lr: {grid: [0.0003, 0.003, 0.03, 0.1]}}}
  FT, 10 epochs: {set: {personalize: {name: ft, epochs: 10}}, space: *rates}
  LP-FT: {set: {personalize: lp_ft}, space: *rates}
  LP: {set: {personalize: lp}, space: *rates}
  Statistics alone: {set: {personalize: {name: lp, lr: 0, epochs: 3, update_statistics: true}}}
  FedAvg: {}
seeds: [1, 2, 3]
columns: [test/global, test/local, test/worst, test/relative_distortion]
