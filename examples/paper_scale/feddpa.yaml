# The paper's setting: a 7B LLaMA, eight tasks, 20 rounds of 10 epochs. Each actor needs a GPU of 80 GB.
data:
  source: dataset1/  # from the data folder of github.com/Lydia-yang/FedDPA
  split: {val: 0}
task: {name: generation, beams: 4, max_new_tokens: 80}
model: {name: hf, backbone: meta-llama/Llama-2-7b-hf, dtype: bfloat16, eval_batch_size: 8}  # gated: log in first
algorithm: {name: feddpa_t, local_share: 0.5}
rounds: 20
train: {optimizer: adamw, lr: 0.0003, epochs: 10, batch_size: 8, max_grad_norm: 1}  # the paper's batch is larger
eval: {every: 0, diagnostics: mixing}
runtime: {gpus_per_actor: 1, timeout_seconds: 1800}
