# LP-FT and eight other personalizers. Each client has a few kinds of digit, and its own corruption. Needs no download.
# FT and LP-FT fit their own client about equally well, but LP-FT forgets less about the other clients.
data:
  source: digits
  partition: {name: dirichlet_mix, clients: 12, alpha: 0.1}
  shift: corruptions
model: {name: cnn, channels: [16, 32], hidden: [64]}
rounds: 60
train: {batch_size: 16, lr: 0.03, momentum: 0.9}
eval: {diagnostics: [distortion, epochs]}
personalize: [ft, lp, lp_ft, proximal_ft, sparse_ft, soup_ft, lss_ft, lora, adapter]
