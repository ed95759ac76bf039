"""Who plays in an env with several agents, settled once so that every worker on every node has the same."""

from dataclasses import dataclass
from pathlib import Path

from asyncrl.agents.policies import Policies
from asyncrl.config import Config
from asyncrl.config.sources import names_run
from asyncrl.envs.spaces import Description
from asyncrl.errors import CheckpointError, ConfigError
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint


@dataclass(frozen=True)
class Lineup:
    """`trained` has the checkpoint of each fixed agent that another run plays."""

    policies: Policies
    trained: dict[int, Checkpoint]

    @classmethod
    def read(cls, description: Description, config: Config) -> Lineup:
        """Blocks, while it reads those checkpoints."""
        policies = Policies(description, config)
        runs = {agent: source for agent, source in policies.fixed.items() if names_run(source)}
        try:
            found = {source: checkpoints.find(Path(source))[0] for source in set(runs.values())}
        except CheckpointError as error:
            raise ConfigError(f"agents.fixed: {error}") from None
        return cls(policies, {agent: found[source] for agent, source in runs.items()})
