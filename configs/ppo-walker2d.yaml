# Needs the `envs` extra.
env:
  id: Walker2d-v5
algo:
  lr: 5e-4
model:
  initial_log_std: -0.5
total_steps: 1_000_000
