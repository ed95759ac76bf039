"""A stand-in for a remote service, for quiz.py. Every step takes 20 ms.

python examples/remote/server.py [PORT]
"""

import asyncio
import random
import socket
import sys

from aiohttp import web

LATENCY_S = 0.02
ROUNDS = 10


class Game:
    def __init__(self, seed: int) -> None:
        self.random, self.left = random.Random(seed), ROUNDS
        self.numbers: list[float] = []

    def ask(self) -> list[float]:
        self.numbers = [self.random.random() for _ in range(3)]
        return self.numbers


class Service:
    def __init__(self) -> None:
        self.games: dict[str, Game] = {}
        self.hang_next = False

    async def reset(self, request: web.Request) -> web.Response:
        game = self.games[request.match_info["name"]] = Game((await request.json())["seed"])
        return web.json_response({"numbers": game.ask()})

    async def step(self, request: web.Request) -> web.Response:
        game, answer = self.games[request.match_info["name"]], (await request.json())["answer"]
        if self.hang_next:
            self.hang_next = False
            await asyncio.Event().wait()
        await asyncio.sleep(LATENCY_S)
        score = float(game.numbers[answer] == max(game.numbers))
        game.left -= 1
        return web.json_response({"numbers": game.ask(), "score": score, "over": game.left == 0})

    async def hang(self, request: web.Request) -> web.Response:
        self.hang_next = True
        return web.Response(text="The next step will get no answer.\n")


def main(port: int = 8642) -> None:
    service, app = Service(), web.Application()
    app.router.add_post("/games/{name}/reset", service.reset)
    app.router.add_post("/games/{name}/step", service.step)
    app.router.add_post("/hang", service.hang)
    listener = socket.create_server(("127.0.0.1", port))
    print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, backlog=1024, handler_cancellation=True, print=None)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
