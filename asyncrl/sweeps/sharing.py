"""Dividing the cores and the env indices among the runs that go on at once. Decisions only."""

from collections.abc import Sequence

from asyncrl.collection.placement import with_env_count
from asyncrl.config import Config
from asyncrl.context import Share
from asyncrl.errors import ConfigError

#: One for a worker and one for the learner.
_LEAST_CORES = 2
#: All the runs are supervised by one thread.
_MOST_BY_DEFAULT = 16


def shares(configs: Sequence[Config], cores: int, parallel: int | None, jobs: int) -> list[Share]:
    """One for each run at a time. `jobs` is how many could go on at once."""
    if parallel is None:
        workers = [config.workers.count for config in configs if not config.is_auto("workers.count")]
        parallel = min(max(1, cores // max([_LEAST_CORES, *workers])), _MOST_BY_DEFAULT)
    parallel = min(parallel, jobs)
    if parallel > 1 and any(config.http.port for config in configs):
        raise ConfigError("Runs side by side cannot share an http.port. Leave it at 0, and watch with `asyncrl board`.")
    return [Share(max(1, cores // parallel), place * indices_per_run(configs)) for place in range(parallel)]


def indices_per_run(configs: Sequence[Config]) -> int:
    """The evaluators' envs take the indices after the training envs."""
    envs = max(with_env_count(config).env.count for config in configs)
    return envs + max(config.eval.env.count if config.eval.every_steps else 0 for config in configs)
