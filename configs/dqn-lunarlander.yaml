# Needs the `envs` extra.
env:
  id: LunarLander-v3
algo:
  name: dqn
  effort: low
total_steps: 500_000
