# CartPole without its velocities, which the policy has to infer from what it remembers.
env:
  id: CartPole-v1
  wrappers:
    - id: ../examples/wrappers.py:keep
      kwargs: {indices: [0, 2]}
model:
  memory: lstm
total_steps: 300_000
