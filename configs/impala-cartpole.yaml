env:
  id: CartPole-v1
algo:
  name: impala
total_steps: 500_000
