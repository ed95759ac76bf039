# Needs `pip install minatar`.
env:
  id: ../examples/minatar_breakout.py:make
  count: 64
algo:
  name: impala
  rollout_steps: 16
  minibatch_size: 512
  entropy_weight: 0.05  # with a tenth of this, some seeds settle near a score of 6
total_steps: 5_000_000
