# How should FedDPA weigh its two adapters? `mix` trains nothing, so all the trials share one federated stage.
# To scale up: give `experiment` your own tasks, and add a method for feddpa_t.
experiment:
  data:
    source: {name: word_games, samples: 60}
    split: {val: 0.2, test: 0.1}
  task: {max_new_tokens: 6}
  model: {name: hf, backbone: distilbert/distilgpt2, template: "{input}\n{instruction}\n"}
  algorithm: feddpa_f
  rounds: 3
  train: {optimizer: adamw, lr: 0.005, batch_size: 8, max_grad_norm: 1}
  eval: {every: 0}
metric: val/overall  # test-time personalization
methods:
  mix:
    set: {personalize: {name: mix, centre: true}}
    space:
      personalize.scale: {grid: [0.5, 1]}
      personalize.similarity: {grid: [cosine, pearson, l2]}
