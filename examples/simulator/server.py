"""A stand-in for a simulator, which rover.py launches: one JSON request per line, and one reply.

python examples/simulator/server.py PORT

Like many real ones, it keeps its port after its client has gone.
"""

import contextlib
import json
import random
import socket
import sys
from typing import Any

HEADINGS = (1, 1j, -1, -1j)
RANGE = 30


class World:
    """Places are complex numbers. Arriving earns 1, and each step towards the beacon a share of another 1."""

    def __init__(self, seed: int) -> None:
        draw = random.Random(seed)
        self.beacon = complex(draw.randint(1, 5), draw.randint(0, 5)) * draw.choice(HEADINGS)
        self.rover, self.charge = 0j, RANGE

    def drive(self, heading: int) -> dict[str, Any]:
        before = abs(self.beacon - self.rover)
        self.rover += HEADINGS[heading]
        self.charge -= 1
        arrived = self.rover == self.beacon
        progress = (before - abs(self.beacon - self.rover)) / abs(self.beacon)
        return {"reward": progress + arrived, "over": arrived or self.charge == 0}

    def sensors(self) -> dict[str, Any]:
        offset = self.beacon - self.rover
        return {
            "rover": {"position": [self.rover.real, self.rover.imag], "battery": [self.charge / RANGE]},
            "beacon": {"offset": [offset.real, offset.imag], "near": int(abs(offset) < 2)},
        }


def serve(client: socket.socket) -> None:
    for line in client.makefile("rb"):
        request, reply = json.loads(line), {}
        if "seed" in request:
            world = World(request["seed"])
        else:
            reply = world.drive(request["drive"])
        client.sendall(json.dumps({**reply, "sensors": world.sensors()}).encode() + b"\n")


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as listener:
        print("ready", flush=True)
        while True:
            with contextlib.suppress(ConnectionError), listener.accept()[0] as client:
                serve(client)
