# In the manner of btgym's A3C: short, stale rollouts and an LSTM, with each env behind a server of its own.
env:
  id: rover.py:Rover
  kwargs:
    base_port: 21000
    timeout_s: 10
  count: 8
algo:
  name: a2c
  rollout_steps: 20
  max_policy_lag: 4
  entropy_weight: 0.01
model:
  memory: lstm
  feed_previous: true
total_steps: 100_000
