"""Envs with several agents: who learns from what, who plays whom, and what a trained run offers."""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import asyncrl
from asyncrl.agents.policies import Policies
from asyncrl.agents.self_play import POOL_SIZE
from asyncrl.collection.placement import place
from asyncrl.envs.messages import StepTiming
from asyncrl.envs.probe import RandomPlay
from asyncrl.errors import BadData, ConfigError
from asyncrl.learner.pool import SnapshotPool
from asyncrl.rollout.weights import WeightBoard
from asyncrl.storage import checkpoints
from tests.driving import local
from tests.harness import ROOT, env, need, read_lines

WITNESS = f"algo.name={env('Witness', 'agent_algorithms')}"
SMALL = ("env.count=4", "algo.rollout_steps=8", "algo.epochs=1", "workers.inference=local", "seed=1")


@pytest.fixture(autouse=True)
def pettingzoo():
    need("pettingzoo")


def game(name):
    return env(name, "agent_envs")


def written(kind):
    return [row for path in sorted(Path().glob(f"{kind}-*.jsonl")) for row in read_lines(path)]


def audit():
    """Compare all that the algorithms got with all that the envs gave. Returns counts of what was seen."""
    given = {tuple(key): rest for key, *rest in written("given")}
    moves, seen = defaultdict(list), Counter()
    for row in written("learned"):
        *number, agent, move = key = tuple(map(int, row["before"]["observation"][:4]))
        action, reward, ending, earned = given[key]
        assert np.clip(row["action"], -1, 1 if agent == 2 else 2) == pytest.approx(action) and row["reward"] == reward
        assert row["before"].get("agent_id", 2) == agent
        if row["ending"] == "truncated" and not row["length"]:
            assert ending is None
            seen["cut"] += 1
        else:
            assert row["ending"] == ending
            assert (row["length"], row["return"] if ending else None) == ((move + 1, earned) if ending else (0, None))
            seen[ending] += 1
        if ending != "terminated":
            assert row["after"]["observation"][:4] == [*number, agent, move + 1]
        if "global_state" in row["before"]:
            assert row["before"]["global_state"][:2] == number
            assert ending == "terminated" or row["after"]["global_state"][:2] == number
            seen["central"] += 1
        if row["memory"] is not None and move == 0:
            assert row["memory"] == 0
        seen["remembered"] += bool(row["memory"])
        seen[f"agent {agent}"] += 1
        moves[*number, agent].append(move)
    assert all(sorted(made) == list(range(len(made))) for made in moves.values()), "a move is missing or repeated"
    return seen


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("Together", ("workers.count=1", "agents.critic=central")),
        ("InTurn", ("workers.count=1", "agents.critic=central", "model.memory=gru")),
        *[
            pytest.param(name, ("agents.critic=central", *more), marks=pytest.mark.slow)
            for name, *more in [
                ("Together", "workers.count=2", "env.kwargs.crashes=0.0007"),
                (
                    "InTurn",
                    "workers.count=3",
                    "workers.inference=central",
                    "model.memory=gru",
                    "env.kwargs.crashes=0.002",
                ),
                ("AwaitedInTurn", "workers.count=1", "model.memory=gru"),
                ("Awaited", "workers.count=1", "log.info_keys=[at_once]"),
            ]
        ],
    ],
)
def test_each_agent_learns_from_exactly_its_own_transitions_under_faults(cli, name, more):
    run = cli.run(game(name), WITNESS, *SMALL, "env.kwargs.faults=0.01", "total_steps=4000", *more)
    seen = audit()
    assert all(
        seen[what] > 5 for what in ("cut", "terminated", "truncated", "agent 0", "agent 1", "agent 2", "central")
    )
    assert bool(seen["remembered"]) == ("model.memory=gru" in more)
    # Only the columns that wait for their policy's next batch are counted and not yet learned from.
    assert 0 <= run.summary["steps"] - len(written("learned")) < 12 * 8
    assert {fault["kind"] for fault in run.summary["faults"]} == {"exception", *["crash"] * ("crashes" in more[-1])}
    assert "Policy red acts for red_0, red_1. Policy blue acts for blue." in run.stderr
    metrics = run.metrics[-1]
    assert {"red/policy_loss", "blue/policy_loss"} < metrics.keys()
    returns = [metrics[f"return/{agent}"] for agent in ("red_0", "red_1", "blue")]
    assert metrics["return_mean"] == pytest.approx(np.mean(returns))
    assert name != "Awaited" or metrics["info/at_once"] == 4


@pytest.mark.slow
def test_coroutine_games_repeat_exactly_if_asked_and_a_fault_in_one_is_reproduced(cli):
    words = (game("AwaitedInTurn"), *SMALL, "workers.count=1")
    first, second = (cli.run(*words, "deterministic=true", "total_steps=600", dir=name).metrics for name in "ab")
    assert [row["red/policy_loss"] for row in first[2:]] == [row["red/policy_loss"] for row in second[2:]] != []
    assert len(cli.json("eval", "a", "--episodes", "3")["returns"]) == 3
    cli.run(*words, "env.kwargs.poisoned=blue", "workers.max_restarts=3", code=1)
    assert "observation[1] is NaN, for agent 'blue'" in cli("reproduce", "run", code=1).stdout


def test_a_wrapper_that_drops_an_awaited_turn_is_refused():
    from pettingzoo.utils import BaseWrapper

    from tests.agent_envs import AwaitedInTurn, InTurn

    class Turns(InTurn):
        step = AwaitedInTurn.step

    envs = local(lambda: BaseWrapper(Turns()))
    with pytest.warns(RuntimeWarning, match="never awaited"), pytest.raises(BadData, match="a wrapper around it"):
        RandomPlay(envs, *envs.open(0), 0).step()


def test_a_run_is_evaluated_loaded_and_exported_for_each_agent(cli):
    need("onnxruntime")
    import onnxruntime

    cli.run(game("Together"), *SMALL, "workers.count=1", "total_steps=500", "log.info_keys=[moves]", "algo.lr=0.05")
    result = cli.json("eval", "run", "--episodes", "4")
    assert result["return_by_agent"].keys() == {"red_0", "red_1", "blue"} and 1 <= result["info"]["moves"] <= 6
    with pytest.raises(ConfigError, match="holds policies for red_0, red_1, blue"):
        asyncrl.load_policy("run")
    assert asyncrl.load_policy("run", agent="blue").act(np.zeros(5)).shape == (1,)
    reds = [asyncrl.load_policy("run", agent=agent) for agent in ("red_0", "red_1")]
    obs, masks = np.random.default_rng(0).random((6, 4), np.float32) * 9, ~np.eye(3, dtype=bool)[[0, 1, 2] * 2]
    assert not np.allclose(*(red.probabilities(obs[0], masks[0]) for red in reds)), "they cannot tell who they are"
    assert asyncrl.export("run", "red.onnx", agent="red_1")["inputs"] == ["observation", "mask"]
    exported = onnxruntime.InferenceSession("red.onnx").run(None, {"observation": obs, "mask": masks})[0]
    assert (
        exported.tolist() == reds[1].act_batch(obs, masks).tolist() == list(map(reds[1].act, obs, masks, strict=True))
    )


def test_self_play_learns_one_side_only_and_its_pool_and_rating_survive_a_resume(cli):
    run = cli.run(game("Duel"), WITNESS, *SMALL, "workers.count=1", "total_steps=4000", "algo.lr=0.02")
    learners = defaultdict(set)
    for row in written("learned"):
        learners[row["before"]["observation"][0]].add(row["before"]["agent_id"])
    alone = Counter(tuple(agents) for agents in learners.values() if len(agents) == 1)
    assert 0.13 < alone.total() / len(learners) < 0.27 and min(alone[0,], alone[1,]) > alone.total() / 3
    last = run.metrics[-1]
    assert last["rating"] > 100 and last["snapshots"] > 3
    best = checkpoints.find(run.dir, best=True)[0].meta
    assert best["training_return"] == max(row.get("rating", -999) for row in run.metrics)

    assert f"Rating: {last['rating']:.0f}," in run.stderr

    rows = len(run.metrics)
    first = cli.run("--resume", "total_steps=4200").metrics[rows]
    assert all(first[name] >= last[name] for name in ("snapshots", "rated_games"))
    assert first["rating"] == pytest.approx(last["rating"], abs=30)
    result = cli.json("eval", "run", "--against", "random", "--episodes", "40")
    assert result["win_rate"] > 0.7 and result["win_rate"] + result["draw_rate"] + result["loss_rate"] == 1
    assert result["return_by_agent"].keys() == {"player_0", "player_1"}


@pytest.mark.slow
def test_fixed_agents_are_not_learned_from_and_may_be_a_script_or_another_run(cli):
    script = f"agents.fixed={{red_*: '{game('first_allowed')}'}}"
    cli.run(game("InTurn"), WITNESS, *SMALL, "workers.count=1", "total_steps=300", script, dir="blue")
    assert {what for what in audit() if str(what).startswith("agent")} == {"agent 2"}
    assert all(action == (key[3] % 3 == 0) for key, action, *_ in written("given") if key[2] < 2)
    refused = cli("run", game("InTurn"), *SMALL, "agents.fixed.blue=blue", code=2).stderr
    assert "an algorithm of its own that this run does not use" in refused
    players = ("agents.fixed.blue=blue", "agents.fixed.red_1=random", "eval.every_steps=1000", "eval.episodes=2")
    run = cli.run(game("InTurn"), WITNESS, *SMALL, "workers.count=1", "total_steps=300", *players)
    evaluation = run.summary["evaluation"]
    assert evaluation["return_mean"] == evaluation["return_by_agent"]["red_0"]


@pytest.mark.slow
def test_a_fault_names_its_agent_and_is_reproduced(cli):
    stderr = cli.run(
        game("InTurn"), *SMALL, "workers.count=1", "env.kwargs.poisoned=blue", "workers.max_restarts=3", code=1
    ).stderr
    assert "observation[1] is NaN, for agent 'blue'" in stderr
    assert "observation[1] is NaN, for agent 'blue'" in cli("reproduce", "run", code=1).stdout


@pytest.mark.slow
async def test_dqn_on_a_coroutine_game_takes_calls_and_starts_another_run():
    need("imageio")
    settings = {"env": {"count": 2}, "workers": {"count": 1}, "agents": {"fixed": {"blue": "random"}}}
    settings["algo"] = {"name": "dqn", "learning_starts": 100}
    async with asyncrl.start(game("Awaited"), dir="first", **settings) as run:
        async for event in run.events():
            if event["event"] == "update":
                break
        await run.set_attr("level", 3)
        assert await run.get_attr("level") == [3, 3]
    settings["algo"]["lr"] = 0
    asyncrl.train(game("Awaited"), dir="second", init_from="first", total_steps=300, progress=False, **settings)
    first, second = (asyncrl.load_policy(name, agent="red_1") for name in ("first", "second"))
    assert all((a == b).all() for a, b in zip(first.model.parameters(), second.model.parameters(), strict=True))
    assert np.isfinite(second.value(np.zeros(4), [1, 1, 0]))
    asyncrl.evaluate("second", episodes=1, video="game.mp4")
    assert Path("game.mp4").stat().st_size


@pytest.mark.slow
def test_a_person_plays_connect_four_against_a_run(cli):
    need("pygame")
    words = ("workers.count=1", "algo.gae_lambda=0.95", "total_steps=200")
    cli.run("pettingzoo.classic.connect_four_v3:env", *SMALL, *words)
    stored = Path("run/config.yaml").read_text()
    assert all(x in stored for x in ("entropy_weight: 0.15", "gamma: 0.95", "gae_lambda: 0.95", "grid_cnn: wide"))
    command, moves = [sys.executable, ROOT / "examples/connect_four.py", "run"], "x\n9\n" + "1\n2\n3\n4\n5\n6\n7\n" * 30
    done = subprocess.run(command, input=moves, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] in ("You win.", "You lose.", "A draw."), done.stderr


def test_check_says_who_would_play_whom(cli):
    found = json.loads(cli("check", game("InTurn"), "--steps", "200", "--in-process", "--json").stdout)
    assert found["agents"].startswith("Policy red acts for red_0, red_1.") and found["seeding"] == "repeats"
    assert found["episodes"] > 3 and "observation['blue']" in found["spaces"]


def policies_for(name="Together", algo="ppo", **agents):
    description = local(game(name)).open(0)[0].spaces.description
    return Policies(description, asyncrl.Config(env=game(name), algo={"name": algo}, agents=agents))


def test_auto_shares_a_policy_between_like_agents_and_picks_the_critic():
    assert policies_for().settings() == {
        "agents.policies": {"red": ["red_0", "red_1"], "blue": ["blue"]},
        "agents.critic": "central",
    }
    assert not policies_for("InTurn").central and not policies_for(algo="dqn").central
    assert policies_for(policies={"a": "red_0", "b": "*_1", "c": "b*"}).sides == [[0], [1], [2]]
    assert (policies_for().self_play, policies_for("Duel").self_play) == (0, 0.2)
    assert policies_for("Duel", fixed={"player_1": "random"}).self_play == 0


@pytest.mark.parametrize(
    ("agents", "expected"),
    [
        ({"policies": {"all": "*"}}, "blue cannot share the policy all with red_0"),
        ({"policies": {"red": "red_*"}}, "blue is in none"),
        ({"policies": {"a": "red_*", "b": "red_1", "c": "blue"}}, "red_1 is in a and b"),
        ({"fixed": {"green": "random"}}, "'green' matches no agent"),
        ({"fixed": {"*": "random"}}, "leaves none to train"),
        ({"fixed": {"red_*": "random"}, "self_play": 0.2}, "needs two agents that learn"),
        ({"critic": "central", "algo": "dqn"}, "dqn has none"),
    ],
)
def test_settings_that_do_not_fit_the_agents_are_refused(agents, expected):
    with pytest.raises(ConfigError, match=expected):
        policies_for(**agents)


def test_with_no_state_a_central_critic_sees_every_observation():
    duel, _ = local(game("Duel")).open(0)
    assert duel.state().tolist() == [duel.env.game, 0] * 2
    assert policies_for("Duel", critic="central").learning[0].spaces.observation.leaves[-1].shape == (4,)


@pytest.mark.parametrize("name", ["Together", "InTurn"])
def test_a_time_limit_truncates_every_agent_with_the_reward_that_it_is_owed(name):
    envs = local(game(name), max_episode_steps=3)
    env, rows = envs.open(0)
    for seed in range(20):
        envs.reset(env, rows, seed)
        play, rewards, ended = RandomPlay(envs, env, rows, seed), Counter(), False
        while not ended:
            ended = play.step()[1]
            rewards.update({each.agent: 1 for each in env.transitions})
        assert env.steps <= 3 and all(each.terminated != each.truncated for each in env.transitions)
        for number, key in enumerate(env.env.possible_agents):
            assert rewards[number] == env.env.moves[key]
            assert not rewards[number] or env.returns[number] == env.env.earned[key] + env.env.owed[key]


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda env, result: result[1].pop("blue"), "agent 'blue' acted, and is missing from the rewards"),
        (lambda env, result: result[1].update(blue=np.nan), "reward is NaN, for agent 'blue'"),
        (lambda env, result: result[0].pop("red_0"), "observation is missing, for agent 'red_0'"),
        (lambda env, result: env.agents.remove("blue"), "agent 'blue' left the game, and was neither"),
        (lambda env, result: env.agents.append("green"), "agent 'green' is not among possible_agents"),
        (lambda env, result: result.pop(), "expected dicts by agent of observations, rewards"),
    ],
)
def test_a_step_that_breaks_the_api_is_refused_by_name(spoil, expected):
    env, rows = local(game("Together")).open(0)
    env.built.env.ending = lambda: None
    result = list(env.env.step({"red_0": 1, "blue": np.zeros(1, np.float32)}))
    spoil(env.built.env, result)
    with pytest.raises(BadData, match=expected):
        env.accept_step(result, rows, 0)


def test_only_gymnasiums_wrappers_are_refused_and_an_error_in_another_is_shown():
    def broken(env):
        raise KeyError("its own error")

    with pytest.raises(KeyError, match="its own error"):
        local(game("Duel"), wrappers=[broken]).open(0)
    with pytest.raises(ConfigError, match="takes no Gymnasium wrappers"):
        local(game("Duel"), wrappers=["gymnasium.wrappers:RecordEpisodeStatistics"]).open(0)
    assert local(game("InTurn"), wrappers=["pettingzoo.utils:OrderEnforcingWrapper"]).open(0)[0].acting == [0]


def test_the_pool_spans_the_whole_run_and_comes_back_from_its_tensors():
    boards = [WeightBoard({"w": ((), "int64"), "rating": ((1,), "float64")}, 2, np.zeros) for _ in range(POOL_SIZE)]
    pool = SnapshotPool({})
    pool.attach(boards, {"w": np.array(0)})
    for update in range(1, 1001):
        pool.note([[0.0, float(update % 4 > 0)], [np.nan, np.nan]], {"w": np.array(update)})
    assert pool.games == 1000 and pool.rating == pytest.approx(400 * np.log10(3), abs=5)
    saved = pool.tensors()
    taken = [int(tensor) for name, tensor in saved.items() if name.endswith("/w")]
    assert taken[0] == 0 and POOL_SIZE / 2 < len(taken) <= POOL_SIZE and np.diff([*taken, 1000]).max() < 1000 / 7
    again = SnapshotPool(saved).tensors()
    assert list(again) == list(saved) and all((again[name] == saved[name]).all() for name in saved)


@pytest.mark.slow
def test_slow_games_get_a_worker_each_with_no_torch_and_play_earlier_versions_on_the_server(cli):
    words = ("env.count=6", "algo.rollout_steps=8", "algo.epochs=1", "algo.lr=0.02", "log.info_keys=[torch]", "seed=1")
    run = cli.run(game("SlowDuel"), WITNESS, *words, "workers.inference=central", "total_steps=6000")
    last = run.metrics[-1]
    assert len(run.summary["workers"]) == 6 and last["info/torch"] == 0
    assert last["rating"] > 100 and last["rated_games"] > 100  # against itself, it would stay near 0


def test_workers_are_few_if_each_must_load_another_runs_policy():
    def workers(player):
        config = asyncrl.Config(env={"id": game("Duel"), "count": 64}, agents={"fixed": {"player_1": player}})
        return place(config, StepTiming(wall_s=0.05, cpu_s=0.0), cores=2, coroutine=False).workers

    assert (workers("random"), workers("runs/old")) == (64, 8)
