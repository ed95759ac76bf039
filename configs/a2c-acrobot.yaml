env:
  id: Acrobot-v1
algo:
  name: a2c
total_steps: 500_000
