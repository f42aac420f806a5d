# DINOv2 on digits, in another style for each client. For: python studies/feddpa.py studies/feddpa_images.yaml
data:
  source: digits
  subsample: 800
  partition: {name: iid, clients: 4}
  shift: domains
  split: {val: 0, test: 0.5}  # 100 training and 100 test images each; nothing is tuned
model: {name: hf, backbone: facebook/dinov2-small, size: 56}
rounds: 4
train: {optimizer: adamw, lr: 0.001, batch_size: 10, max_grad_norm: 1}
eval: {every: 0, diagnostics: mixing}
