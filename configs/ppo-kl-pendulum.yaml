# In the manner of BatchPPO: a KL penalty, and updates counted in episodes.
env:
  id: Pendulum-v1
algo:
  objective: kl
  update_episodes: 32
  rollout_steps: 200
  minibatch_size: 800
total_steps: 1_000_000
