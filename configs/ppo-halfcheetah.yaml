# Needs the `envs` extra.
env:
  id: HalfCheetah-v5
algo:
  lr: 5e-4
  gamma: 0.98
  gae_lambda: 0.92
model:
  activation: relu
  initial_log_std: -1
total_steps: 1_000_000
