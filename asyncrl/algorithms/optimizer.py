"""Adam and RMSProp with gradient clipping, over all parameters as one vector."""

import math
from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, nn

ADAM = (0.9, 0.999)
#: Adam with no momentum is RMSProp, with its running square corrected for starting at 0.
RMSPROP = (0.0, 0.99)
#: The gradients of a residual network are far smaller.
_EPSILON, _RESIDUAL_EPSILON = 1e-5, 1e-8


class Optimizer(nn.Module):
    """Adam (Kingma and Ba, 2015). For small networks the cost is per tensor, so this keeps just one.

    The parameters become views of that vector: build the optimiser after the model is on its device.
    `torch.optim` would add a second of imports to every start.
    """

    steps: Tensor
    mean: Tensor
    square: Tensor
    flat: Tensor
    log_betas: Tensor

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        betas: tuple[float, float],
        max_norm: float,
        heartbeat: Callable[[], None],
        unit_rows: Collection[Tensor] = (),
    ) -> None:
        """Any of the parameters that are among `unit_rows` have their rows set to length 1 after each step."""
        super().__init__()
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._unit_rows = [ours for ours in self._trained if any(ours is weight for weight in unit_rows)]
        self._epsilon = _RESIDUAL_EPSILON if self._unit_rows else _EPSILON
        self._betas, self._max_norm, self._heartbeat = betas, max_norm, heartbeat
        flat = torch.cat([parameter.detach().flatten() for parameter in self._trained])
        self._parts = flat.split([parameter.numel() for parameter in self._trained])
        self._link()
        self.register_buffer("flat", flat, persistent=False)
        self.register_buffer(
            "log_betas", flat.new_tensor([math.log(beta or 1e-30) for beta in betas]), persistent=False
        )
        self.register_buffer("steps", flat.new_zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros_like(flat))
        self.register_buffer("square", torch.zeros_like(flat))

    def step(self, loss: Tensor, lr: Tensor | float) -> Tensor:
        """Take one step down `loss`, and return the gradient's norm before clipping. Nothing waits for a GPU."""
        gradients = torch.autograd.grad(loss, self._trained, allow_unused=True, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in gradients])
        norm: Tensor = torch.linalg.vector_norm(gradient)
        gradient /= norm.div(self._max_norm).clamp_(min=1)
        mean = self.mean.lerp_(gradient, 1 - self._betas[0])
        square = self.square.lerp_(gradient.square_(), 1 - self._betas[1])
        mean_bias, square_bias = (self.steps.add_(1) * self.log_betas).expm1_().neg_().unbind()  # 1 - beta^steps
        root = (square / square_bias).rsqrt_().reciprocal_()  # sqrt is several times slower on a dead unit's zeros
        self.flat.addcdiv_(mean * (lr / mean_bias), root.add_(self._epsilon), value=-1)
        self._link()
        with torch.no_grad():
            for weight in self._unit_rows:
                weight.div_(torch.linalg.vector_norm(weight, dim=1, keepdim=True))
        self._heartbeat()
        return norm

    def _link(self) -> None:
        """Checked at every step, because a module may move its own parameters, as cuDNN's recurrent layers do."""
        for parameter, part in zip(self._trained, self._parts, strict=True):
            if parameter.data_ptr() != part.data_ptr():
                parameter.data = part.view(parameter.shape)
