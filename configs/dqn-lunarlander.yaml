# Needs the `envs` extra.
env:
  id: LunarLander-v3
algo:
  name: dqn
total_steps: 500_000
