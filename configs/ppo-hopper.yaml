# Needs the `envs` extra.
env:
  id: Hopper-v5
total_steps: 1_000_000
