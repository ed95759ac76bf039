env:
  id: MountainCar-v0
algo:
  name: dqn
model:
  activation: tanh  # with ReLU, most seeds never reach the goal
total_steps: 500_000
