env:
  id: Pendulum-v1
algo:
  name: sac
  effort: low
total_steps: 20_000
