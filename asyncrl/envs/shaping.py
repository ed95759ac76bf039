"""Where what an agent learns from differs from the episodes and returns that are reported."""

from dataclasses import dataclass

#: The key in `info` of a step that cost a life, but did not end the episode.
LIFE_LOST = "life_lost"


@dataclass(frozen=True)
class Shaping:
    """An env has one as its `shaping`. With `ends_at_lost_life`, each life is an episode to the agent."""

    clips_rewards: bool
    ends_at_lost_life: bool
