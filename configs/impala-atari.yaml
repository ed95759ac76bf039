# The paper's deep agent: a residual CNN, then an LSTM that also sees the last action and reward.
# Needs the `envs` extra, and is sized for a GPU. It has not been trained to a score.
env:
  id: ALE/Pong-v5
  count: 32
algo:
  name: impala
  rollout_steps: 100
  minibatch_size: 3200
  lr: 6e-4
  trace_lambda: 1
  entropy_weight: 0.01
model:
  cnn: impala
  memory: lstm
  memory_size: 256
  feed_previous: true
  hidden: []
total_steps: 50_000_000
