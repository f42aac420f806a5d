# LP-FT and eight other personalizers. Each client's digits have a different corruption. Needs no download.
data:
  source: digits
  partition: {name: iid, clients: 12}
  shift: corruptions
model: {name: cnn, channels: [16, 32], hidden: [64]}
rounds: 60
train: {batch_size: 16, lr: 0.03, momentum: 0.9}
eval: {diagnostics: [distortion, epochs]}
personalize: [ft, lp, lp_ft, proximal_ft, sparse_ft, soup_ft, lss_ft, lora, adapter]
