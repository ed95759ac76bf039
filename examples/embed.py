"""Train inside an asyncio program, stop when the agent is good enough, and use the policy.

python examples/embed.py
"""

import asyncio

from corridor import Corridor

import asyncrl


async def main() -> None:
    async with asyncrl.start(lambda: Corridor(length=10), total_steps=200_000) as run:
        async for event in run.events():
            if event["event"] == "update" and (event["return_mean"] or 0) > 0.88:
                break  # leaving the block checkpoints and stops the run
    print(f"Trained for {run.status()['steps']:,} steps, in {run.dir}")

    policy, env = asyncrl.load_policy(run.dir), Corridor(length=10)
    observation, _ = env.reset()
    terminated = truncated = False
    while not (terminated or truncated):
        observation, _, terminated, truncated, _ = env.step(policy.act(observation))
    print(f"Reached position {env.position} in {env.steps} steps")


asyncio.run(main())
