env:
  id: MountainCar-v0
algo:
  name: dqn
  effort: low
model:
  activation: tanh  # with ReLU, most seeds never reach the goal
total_steps: 500_000
