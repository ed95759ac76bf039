"""An algorithm of one's own: the policy gradient with a learned baseline, and one setting.

asyncrl run CartPole-v1 algo.name=examples/reinforce.py:Reinforce algo.lr=5e-3 total_steps=200000
"""

from asyncrl.algorithms import Algorithm
from asyncrl.algorithms.estimators import generalized_advantages
from asyncrl.config.algorithms import AlgoConfig


class Reinforce(Algorithm):
    class Settings(AlgoConfig):
        baseline_weight: float = 0.5

    def update(self, rollout, steps):
        self.scale_rewards.observe(rollout)
        rewards = self.scale_rewards(rollout.rewards)
        _, policy, values, next_values = self.model.review(rollout)
        advantages = generalized_advantages(
            rewards, values.detach(), next_values, rollout.terminated, rollout.truncated, self.settings.gamma, 1.0
        )
        log_prob, entropy = policy.log_prob_and_entropy(rollout.actions.flatten(0, 1))
        baseline_loss = (values - (values.detach() + advantages)).square().mean()
        loss = self.settings.baseline_weight * baseline_loss - (log_prob * advantages.flatten()).mean()
        self.optimizer.step(loss, self.learning_rate(steps))
        self.model.observe(rollout)
        return {"baseline_loss": baseline_loss, "entropy": entropy}
