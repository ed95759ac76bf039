# Needs the `envs` extra.
env:
  id: LunarLander-v3
algo:
  gamma: 0.999
  gae_lambda: 0.98
  rollout_steps: 128
total_steps: 1_000_000
