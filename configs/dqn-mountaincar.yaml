env:
  id: MountainCar-v0
algo:
  name: dqn
total_steps: 500_000
