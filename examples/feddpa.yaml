# FedDPA-F on distilgpt2, with four generated tasks. Needs pip install '.[llm]', and downloads 350 MB once.
# The table also scores each adapter alone: the shared one is FedIT (feddpa_f.shared), and the local one is FedLoRA.
data:
  source: {name: word_games, samples: 60}
  split: {val: 0, test: 0.2}
task: {max_new_tokens: 6}
model: {name: hf, backbone: distilbert/distilgpt2, template: "{input}\n{instruction}\n"}
algorithm: feddpa_f
rounds: 3
train: {optimizer: adamw, lr: 0.005, batch_size: 8, max_grad_norm: 1}
eval: {every: 1, diagnostics: mixing}
personalize:
  - {name: mix, label: fedlora, weight: 1}
  - {name: mix, label: centred, centre: true}
