"""Checking the observations and masks that a user gives a policy, and laying them out as rollouts do."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncrl.envs.observations import Observations
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import BadData
from asyncrl.rollout.data import Array


class InputReader:
    """What does not fit raises ValueError. The rows that `one` returns are overwritten by its next call."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces, self._observations, self._row = spaces, Observations(spaces), spaces.new_rows(1)

    def one(self, observation: Any, mask: Any) -> list[Array]:
        mask = self._mask_of(observation, mask, "mask")
        try:
            self._observations.write(observation, self._row, 0)
            if mask is not None:
                self._observations.write_mask(mask, self._row, 0)
            if problem := self._observations.first_non_finite(self._row):
                raise BadData(problem[1])
        except BadData as error:
            raise ValueError(str(error)) from None
        return self._row

    def many(self, observations: Any, masks: Any) -> list[Array]:
        """From a sequence of observations, or from a batch as a vector env gives it."""
        # pandas indexes by label and by column, which would pair the wrong rows.
        observations, masks = (x.to_numpy() if hasattr(x, "iloc") else x for x in (observations, masks))
        stacked = self._is_stacked(observations)
        rows = self._spaces.new_rows(count := self._count(observations, stacked))
        if masks is not None and len(masks) != count:
            raise ValueError(f"There are {count} observations and {len(masks)} masks.")
        i = None
        try:
            if stacked and count:
                self._observations.write_all(observations, rows)
                masks = self._mask_of(observations, masks, "masks")
            for i in range(count):
                mask = None if masks is None else masks[i]
                if not stacked:
                    self._observations.write(observations[i], rows, i)
                    mask = self._mask_of(observations[i], mask, "masks")
                if self._spaces.mask:
                    self._observations.write_mask(mask, rows, i)
            if problem := self._observations.first_non_finite(rows):
                i = problem[0]
                raise BadData(problem[1])
        except BadData as error:
            raise ValueError(f"In {'' if i is None else f'row {i} of '}the batch, {error}") from None
        return rows

    def _is_stacked(self, observations: Any) -> bool:
        if isinstance(observations, tuple):
            return bool(self._spaces.observation.description["kind"] == "Tuple")
        return not isinstance(observations, list) and getattr(observations, "dtype", None) != np.dtype(object)

    def _count(self, observations: Any, stacked: bool) -> int:
        leaf = self._spaces.observation.leaves[0]
        try:
            for key in leaf.path if stacked else ():
                observations = observations[key]
            return len(observations)
        except LookupError, TypeError:
            raise ValueError(f"Pass a list of observations, or a batch with a row of {leaf.name} for each.") from None

    def _mask_of(self, observation: Any, mask: Any, argument: str) -> Any:
        if mask is None and self._spaces.mask == "observation" and isinstance(observation, Mapping):
            mask = observation.get("action_mask")
        if mask is None and self._spaces.mask:
            raise ValueError(f"This policy was trained with action masks, so pass {argument}=.")
        if mask is not None and not self._spaces.mask:
            raise ValueError("This policy was trained without action masks, so pass none.")
        return mask
