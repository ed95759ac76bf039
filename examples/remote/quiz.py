"""A coroutine env: each call is an HTTP request, and one worker keeps 128 of them in flight.

python examples/remote/server.py &
asyncrl run examples/remote/config.yaml
curl -X POST http://127.0.0.1:8642/hang    # during the run: one request hangs, and one env is rebuilt
"""

from typing import Any

import aiohttp
import gymnasium

Json = dict[str, Any]


class Quiz(gymnasium.Env):
    """Pick the largest of three numbers, ten times over."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, client: aiohttp.ClientSession, path: str) -> None:
        self.client, self.path = client, path

    async def reset(self, *, seed: int | None = None, options: Json | None = None) -> tuple[list[float], Json]:
        super().reset(seed=seed)
        return (await self.post("reset", seed=int(self.np_random.integers(2**31))))["numbers"], {}

    async def step(self, action: int) -> tuple[list[float], float, bool, bool, Json]:
        reply = await self.post("step", answer=int(action))
        return reply["numbers"], reply["score"], reply["over"], False, {}

    async def post(self, verb: str, **body: int) -> Json:
        # No timeout is needed here: asyncrl cancels a call at its deadline.
        async with self.client.post(f"{self.path}/{verb}", json=body) as response:
            return await response.json()

    async def close(self) -> None:
        await self.client.close()


async def connect(url: str, env_index: int) -> Quiz:
    """The factory is a coroutine, because an aiohttp client must be made on the running loop."""
    return Quiz(aiohttp.ClientSession(url, raise_for_status=True), f"/games/{env_index}")
