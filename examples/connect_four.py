"""Play Connect Four in the terminal against a trained run. It needs the `agents` extra and pygame-ce.

asyncrl run pettingzoo.classic.connect_four_v3:env --dir runs/four
python examples/connect_four.py runs/four           # add `second` to let the policy begin
"""

import sys

from pettingzoo.classic.connect_four import connect_four

import asyncrl


def show(observation):
    for row in observation["observation"]:
        print(" ".join("X" if yours else "O" if theirs else "." for yours, theirs in row))
    print("1 2 3 4 5 6 7")


def ask(observation):
    free = [str(column + 1) for column, allowed in enumerate(observation["action_mask"]) if allowed]
    while (answer := input("You are X. Your column: ").strip()) not in free:
        print(f"Choose one of {', '.join(free)}.")
    return int(answer) - 1


def main(run, order="first"):
    you, opponent = ("player_1", "player_0") if order == "second" else ("player_0", "player_1")
    policy = asyncrl.load_policy(run, agent=opponent)
    env = connect_four.env()
    env.reset()
    for agent in env.agent_iter():
        observation, reward, over, _, _ = env.last()
        if agent == you:
            show(observation)
            if over:
                print("You win." if reward > 0 else "You lose." if reward < 0 else "A draw.")
        env.step(None if over else ask(observation) if agent == you else policy.act(observation))


if __name__ == "__main__":
    main(*sys.argv[1:])
