# Pong without sticky actions, as in most published results. Needs the `envs` extra, and is sized for a GPU.
env:
  id: ale_py:PongNoFrameskip-v4
  count: 128
algo:
  rollout_steps: 32
  epochs: 4
  minibatch_size: 512
  lr: 6e-4
model:
  hidden: []
total_steps: 5_000_000
