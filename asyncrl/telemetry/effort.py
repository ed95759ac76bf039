"""Which algorithm and effort suit envs of a given speed. Decisions only."""

from asyncrl.config import Config

#: From the quickest to the one that needs the fewest env steps. Each pays once the envs together take this many
#: seconds for a step: about the learner's time for one on a CPU core, over the factor by which it saves steps.
_PAYS_FROM_S = {("ppo", "low"): 0.0, ("sac", "low"): 0.0, ("ppo", "medium"): 0.0003, ("sac", "medium"): 0.003}
_QUICK = [("ppo", "low"), ("impala", "low"), ("a2c", "low")]
_IMPROVES_ON = {("ppo", "medium"): _QUICK, ("sac", "medium"): [*_QUICK, ("ppo", "medium"), ("sac", "low")]}


def recommend(interval_s: float, *, bounded_actions: bool, name: object = None) -> dict[str, str]:
    """Settings for envs that together give a step in each `interval_s`. With a `name`, only for that algorithm."""
    usable = [x for x, least_s in _PAYS_FROM_S.items() if interval_s >= least_s and (bounded_actions or x[0] != "sac")]
    fitting = [x for x in usable if x[0] == name] if name else [x for x in usable if x != ("sac", "low")]
    return dict(zip(("algo.name", "algo.effort"), fitting[-1], strict=True)) if fitting else {}


def advice_for_idle_learner(config: Config, interval_s: float, *, bounded_actions: bool) -> str:
    """A sentence, or nothing if the run is already as frugal as is worth while."""
    best = recommend(interval_s, bounded_actions=bounded_actions)
    better = best["algo.name"], best["algo.effort"]
    now = config.algo.name, getattr(config.algo, "effort", "low")
    if now not in _IMPROVES_ON.get(better, ()):
        return ""
    return f" A new run with {' '.join(f'{key}={value}' for key, value in best.items())} would need fewer env steps."
