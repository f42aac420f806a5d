# FedDPA against its baselines, with flan-t5-small on five of the paper's tasks. feddpa_table.py prints the tables.
#
# The design:
# - Each task is one client, with 96 training and 100 test records. One client, drawn at random, is held out of the
#   rounds. Its task is the unseen one.
# - The rates are the winners of feddpa_rates.yaml.
# - The main scores are ROUGE-1 on a client's own task, and on all four tasks that are trained on. The main comparisons
#   are FedDPA-F and FedDPA-T against FedLoRA.
# - The rows "weight 0.2" and "weight 0.8" change the local adapter's weight in FedDPA-T's training, and keep its rate.
experiment:
  data:
    source: dataset1/  # from the data folder of github.com/Lydia-yang/FedDPA
    subsample:
      classes: [coreference, entailment, paraphrase, question_classification, structure_to_text]
      train: 96
      test: 100
      per_class: true
    split: {val: 0}
  new_clients: 1
  task: {name: generation, max_new_tokens: 32}
  model:
    name: hf
    backbone: google/flan-t5-small
    template: "{instruction}"
    prompt_tokens: 128
    dtype: bfloat16
    eval_batch_size: 20
  rounds: 4
  train: {optimizer: adamw, lr: 0.003, batch_size: 8, max_grad_norm: 1}
  eval: {every: 0, diagnostics: mixing}
methods:
  FedLoRA: {set: {algorithm: feddpa_f, personalize: {name: mix, weight: 1}}}
  FedDPA-F: {set: {algorithm: feddpa_f}}
  FedDPA-T: {set: {algorithm: feddpa_t, train.lr: 0.009}}
  Local: {set: {algorithm: local, train.lr: 0.001}}
  Untuned: {set: {algorithm: fedit, rounds: 0}}
  FedIT: {set: {algorithm: feddpa_f, personalize: {name: mix, weight: 0}}}
  FedDPA-T, weight 0.2: {set: {algorithm: {name: feddpa_t, local_share: 0.2}, train.lr: 0.009}}
  FedDPA-T, weight 0.8: {set: {algorithm: {name: feddpa_t, local_share: 0.8}, train.lr: 0.009}}
  FedDPA-F, centred: {set: {algorithm: feddpa_f, personalize: {name: mix, centre: true}}}
  Fixed mix, 0.5: {set: {algorithm: feddpa_f, personalize: {name: mix, weight: 0.5}}}
seeds: [1, 2, 3]
columns: [test/local, test/overall, test/own_weight, test/other_weight, test/weight_auroc]
