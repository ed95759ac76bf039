"""Envs with several agents: checking them, giving each agent a policy, and collecting their streams. No torch."""
