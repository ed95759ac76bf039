env:
  id: Pendulum-v1
algo:
  name: sac
total_steps: 20_000
