"""An env that launches its own simulator, and talks to it on the loopback port `base_port + env_index`.

asyncrl check examples/simulator/config.yaml
asyncrl run examples/simulator/config.yaml
"""

import json
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.spaces import Box, Dict, Discrete

SERVER = Path(__file__).with_name("server.py")
Json = dict[str, Any]


class Rover(gymnasium.Env):
    """Drive to a beacon before the battery is flat."""

    observation_space = Dict(
        rover=Dict(position=Box(-40, 40, (2,)), battery=Box(0, 1, (1,))),
        beacon=Dict(offset=Box(-50, 50, (2,)), near=Discrete(2)),
    )
    action_space = Discrete(4)

    def __init__(self, env_index: int, base_port: int, timeout_s: float = 10) -> None:
        # A replacement gets the same index, and so the same port. asyncrl has killed the old server by then.
        self.port = base_port + env_index
        self.server = subprocess.Popen([sys.executable, SERVER, str(self.port)], stdout=subprocess.PIPE)
        if not self.server.stdout.readline():
            raise RuntimeError(f"the simulator for port {self.port} exited with code {self.server.wait()}")
        self.socket = socket.create_connection(("127.0.0.1", self.port), timeout_s)
        self.replies = self.socket.makefile("rb")

    def reset(self, *, seed: int | None = None, options: Json | None = None) -> tuple[Json, Json]:
        super().reset(seed=seed)
        return self.ask(seed=int(self.np_random.integers(2**31)))["sensors"], {}

    def step(self, action: int) -> tuple[Json, float, bool, bool, Json]:
        reply = self.ask(drive=int(action))
        return reply["sensors"], reply["reward"], reply["over"], False, {}

    def ask(self, **request: int) -> Json:
        self.socket.sendall(json.dumps(request).encode() + b"\n")
        if not (reply := self.replies.readline()):
            raise ConnectionError(f"the simulator on port {self.port} hung up")
        return json.loads(reply)

    def close(self) -> None:
        self.replies.close()
        self.socket.close()
        with self.server:
            self.server.kill()
