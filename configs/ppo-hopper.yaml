# Needs the `envs` extra.
env:
  id: Hopper-v5
algo:
  entropy_weight: 0.005  # without it, some seeds settle early on a lunge that falls
total_steps: 1_000_000
