"""Running a function of tensors on a GPU again with one launch, in place of one for each kernel."""

from collections.abc import Callable

import torch


def capture[R](function: Callable[[], R], device: torch.device) -> tuple[Callable[[], None], R]:
    """Record `function` as a CUDA graph, which runs none of it. Returns a way to play it, and its results' memory.

    As with a tape, whatever varies must be a tensor that is changed in place. RuntimeError if it cannot be recorded.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    try:
        # By default, a CUDA call in another thread, such as the one that saves a checkpoint, would spoil it.
        with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            return graph.replay, function()
    finally:
        torch.cuda.set_stream(stream)  # a failed recording leaves its own stream in place
