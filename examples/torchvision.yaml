# torchvision's ResNet-18 on grey digits of 8x8 pixels. Needs no download.
# With model.pretrained=true, it starts from torchvision's ImageNet weights (45 MB).
data:
  source: digits
  partition: {name: dirichlet, clients: 4, alpha: 0.5}
model: {name: torchvision, backbone: resnet18, pretrained: false}
rounds: 5
train: {batch_size: 32, lr: 0.02, momentum: 0.9}
personalize: {name: lp, epochs: 5}
