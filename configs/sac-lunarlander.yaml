# Needs the `envs` extra.
env:
  id: LunarLanderContinuous-v3
algo:
  name: sac
  effort: low
  replay_ratio: 0.1
  n_steps: 3
  target_rate: 0.02
model:
  hidden: [128, 128]
total_steps: 500_000
