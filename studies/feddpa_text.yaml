# distilgpt2 on four of the FedDPA paper's tasks. For: python studies/feddpa.py studies/feddpa_text.yaml
data:
  source: dataset1/  # from the data folder of github.com/Lydia-yang/FedDPA
  subsample:
    classes: [entailment, question_classification, paraphrase, structure_to_text]
    train: 80
    test: 40
    per_class: true
  split: {val: 0}  # nothing is tuned
task: {name: generation, max_new_tokens: 32}
model: {name: hf, backbone: distilbert/distilgpt2, prompt_tokens: 96, eval_batch_size: 20}
rounds: 3
train: {optimizer: adamw, lr: 0.003, batch_size: 8, max_grad_norm: 1}
eval: {every: 0, diagnostics: mixing}
