"""Where workers and the inference server meet: a row of shared memory per env. A socket says which to read."""

import struct

from asyncrl.rollout.data import Allocate, Shapes

TOKEN_BYTES = 16
#: A request names a policy, a board of weights, its first row and its number of rows. The first two are 0 unless there
#: are several agents. The reply is the version of the weights.
REQUEST = struct.Struct("!IIII")
REPLY = struct.Struct("!q")


class InferenceBuffers:
    """Answers depend on the request's rows alone, so a request can be repeated after either side has died."""

    def __init__(self, shapes: Shapes, rows: int, new: Allocate) -> None:
        self.port = new((1,), "int64")
        self.token = new((TOKEN_BYTES,), "uint8")
        self.obs = [new((rows, *shape), dtype) for shape, dtype in shapes.obs]
        self.state = new((rows, shapes.state), "float32")
        self.envs = new((rows,), "int64")
        self.actions = new((rows, shapes.action), "float32")
        self.behaviour = new((rows, shapes.behaviour), "float32")
        self.next_state = new((rows, shapes.state), "float32")
