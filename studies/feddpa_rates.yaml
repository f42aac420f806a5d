# Chooses the learning rates for feddpa_flan.yaml. For: rayfl tune studies/feddpa_rates.yaml
#
# The design:
# - The search is a sweep of its own, because generating the test answers takes as long as training does.
# - Each client has 96 training and 48 validation records. A rate is judged by ROUGE-1 on the client's own task.
# - If a winner is at an edge of its grid, that grid grows by one value.
# - FedIT, FedDPA-F and the other mixes have FedLoRA's adapters, so they take FedLoRA's rate.
experiment:
  data:
    source: dataset1/  # from the data folder of github.com/Lydia-yang/FedDPA
    subsample:
      classes: [coreference, entailment, paraphrase, question_classification, structure_to_text]
      train: 144
      test: 1
      per_class: true
    split: {val: 0.3333}
  new_clients: 1
  task: {name: generation, max_new_tokens: 32}
  model:
    name: hf
    backbone: google/flan-t5-small
    template: "{instruction}"
    prompt_tokens: 128
    dtype: bfloat16
    eval_batch_size: 50
  rounds: 4
  train: {optimizer: adamw, batch_size: 8, max_grad_norm: 1}
  eval: {every: 0, panel: 2}
methods:
  FedLoRA: {set: {algorithm: fedlora}, space: {train.lr: {grid: [0.001, 0.003, 0.009]}}}
  FedDPA-T: {set: {algorithm: feddpa_t}, space: {train.lr: {grid: [0.001, 0.003, 0.009, 0.027]}}}
  Local: {set: {algorithm: local}, space: {train.lr: {grid: [0.0003, 0.001, 0.003, 0.009]}}}
