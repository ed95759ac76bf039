"""The types that settings are made of."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Never

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


if TYPE_CHECKING:
    # Start-up replaces every `auto`, so the code after it sees plain values. Before that, ask `Config.is_auto`.
    Auto = Never
else:
    Auto = Literal["auto"]
#: The default of a field that may be `Auto`.
AUTO: Any = "auto"

Code = str | Callable[..., Any]
Number = Annotated[float, BeforeValidator(_no_bool)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_no_bool)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_bool)]
Weight = Annotated[float, Field(ge=0), BeforeValidator(_no_bool)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_no_bool)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)
