"""Scores with several agents, at default settings.

    python -m benchmarks.agents                                  every row, on three seeds
    python -m benchmarks.agents kuhn spread --seeds 1 --steps 200000 --set algo.lr=3e-4

It prints a line of JSON for each run, and needs the `bench` extra. For speed, see benchmarks/agents_speed.py.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np

import asyncrl
from asyncrl import references
from asyncrl.config.sources import from_words

OWN = Path(__file__).with_name("agent_envs.py")
EPISODES = 100
#: Two trainers differ by little more than the noise of a hundred episodes.
COMPARED_EPISODES = 500
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def has_won(marks):
    return any(marks.issuperset(line) for line in LINES)


@cache
def minimax(mover, other):
    """Tic-tac-toe's result under perfect play, for the player whose move it is."""
    free = set(range(9)) - mover - other
    return -1 if has_won(other) else max((-minimax(other, mover | {move}) for move in free), default=0)


def worst_cases(folder, target, steps, seed):
    """Tic-tac-toe: the policy's worst result as first and as second player. 0 is a draw.

    That is over every game that a minimax player could choose, and over every game that anybody could.
    """

    def worst(policy, starts, perfect):
        @cache
        def value(ours, theirs, our_move):
            if has_won(ours) or has_won(theirs) or not (free := set(range(9)) - ours - theirs):
                return has_won(ours) - has_won(theirs)
            if not our_move:
                moves = [x for x in free if not perfect or -minimax(ours, theirs | {x}) == minimax(theirs, ours)]
                return min(value(ours, theirs | {move}, True) for move in moves)
            planes = np.array([[cell in ours, cell in theirs] for cell in range(9)], np.int8).reshape(3, 3, 2)
            move = policy.act({"observation": planes, "action_mask": np.array([cell in free for cell in range(9)])})
            return value(ours | {int(move)}, theirs, False)

        return value(frozenset(), frozenset(), starts)

    first, second = (asyncrl.load_policy(folder, agent=name) for name in ("player_1", "player_2"))
    return {
        f"against_{name}": [worst(first, True, perfect), worst(second, False, perfect)]
        for name, perfect in (("minimax", True), ("anybody", False))
    }


def nash_conv(folder, target, steps, seed):
    """Kuhn poker: what both players together would gain by their best responses, over all their pure strategies."""
    from benchmarks.agent_envs import OPEN, kuhn_observation, kuhn_payoff

    policies = [asyncrl.load_policy(folder, agent=f"player_{player}") for player in range(2)]
    bets = {
        (card, history): policies[len(history) % 2].probabilities(kuhn_observation(card, history))[1]
        for card in range(3)
        for history in OPEN
    }

    def value(bets, cards, history=""):
        if history not in OPEN:
            return kuhn_payoff(cards, history)
        bet = bets[cards[len(history) % 2], history]
        return bet * value(bets, cards, history + "b") + (1 - bet) * value(bets, cards, history + "p")

    def responses(player):
        own = [key for key in bets if len(key[1]) % 2 == player]
        for pure in itertools.product((0, 1), repeat=len(own)):
            changed = bets | dict(zip(own, pure, strict=True))
            yield fmean(value(changed, cards) for cards in itertools.permutations(range(3), 2))

    return {"nash_conv": max(responses(0)) - min(responses(1))}


def wins(folder, target, steps, seed):
    """Against random play, and against the oldest checkpoint that was kept. There both sample, so that games differ."""
    earlier = min((folder / "checkpoints").glob("step-*.ckpt"))
    old = asyncrl.evaluate(folder, against=earlier, episodes=200, sample=True)
    return {
        "against_random": asyncrl.evaluate(folder, against="random", episodes=1000)["win_rate"],
        f"against_{earlier.stem}": old["win_rate"],
    }


def returns(folder, target, steps, seed, episodes=EPISODES):
    return {
        "return": asyncrl.evaluate(folder, episodes=episodes, sample=True)["return_mean"],
        "random": play(references.load(target)(), lambda env, agent, obs: env.action_space(agent).sample(), EPISODES),
    }


def beside_sb3(folder, target, steps, seed):
    from benchmarks.agents_speed import padded, sb3_ppo

    cpu = time.process_time()
    model = sb3_ppo(target, seed).learn(steps)
    cpu = time.process_time() - cpu
    peer = play(padded(target), lambda env, agent, obs: int(model.predict(obs)[0]), COMPARED_EPISODES)
    return {**returns(folder, target, steps, seed, COMPARED_EPISODES), "sb3_return": peer, "sb3_cpu_s": cpu}


def play(env, choose, episodes):
    """The mean return of an agent in a parallel env."""
    total = 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        while env.agents:
            obs, rewards, *_ = env.step({agent: choose(env, agent, obs[agent]) for agent in env.agents})
            total += sum(rewards.values())
    return float(total / episodes / len(env.possible_agents))


#: The env, the steps, and what is measured.
ROWS = {
    "tictactoe": ("pettingzoo.classic.tictactoe_v3:env", 1_000_000, worst_cases),
    "connect_four": ("pettingzoo.classic.connect_four_v3:env", 1_000_000, wins),
    "kuhn": (f"{OWN}:Kuhn", 1_000_000, nash_conv),
    "spread": ("mpe2.simple_spread_v4:parallel_env", 300_000, beside_sb3),
    "speaker_listener": ("mpe2.simple_speaker_listener_v4:parallel_env", 200_000, beside_sb3),
    "zombies": ("pettingzoo.butterfly.knights_archers_zombies_v11:parallel_env", 200_000, returns),
    "foraging": (f"{OWN}:Foraging", 2_000_000, returns),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, help="in place of each row's own")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings of asyncrl's runs")
    parser.add_argument("--alone", action="store_true", help="leave Stable-Baselines3 out")
    given = parser.parse_args()
    for row, seed in itertools.product(given.rows, given.seeds):
        target, steps, measure = ROWS[row]
        steps, measure = given.steps or steps, returns if given.alone and measure is beside_sb3 else measure
        with tempfile.TemporaryDirectory() as scratch:
            folder, before = Path(scratch, "run"), sum(os.times()[:4])
            settings = {"checkpoint": {"keep": 100}, **from_words(given.set)}
            asyncrl.train(target, dir=folder, total_steps=steps, seed=seed, progress=False, **settings)
            status = json.loads((folder / "summary.json").read_text())
            found = {name: status[name] for name in ("steps", "elapsed_s", "steps_per_s")}
            found |= {"cpu_s": sum(os.times()[:4]) - before, "rating": status["metrics"].get("rating")}
            print(json.dumps({"row": row, "seed": seed, **found, **measure(folder, target, steps, seed)}), flush=True)


if __name__ == "__main__":
    main()
