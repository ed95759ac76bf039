# Needs the `envs` extra.
env:
  id: LunarLander-v3
  count: 64
algo:
  name: impala
  rollout_steps: 32
  minibatch_size: 1024
  lr: 2e-3
  gamma: 0.995
total_steps: 5_000_000
