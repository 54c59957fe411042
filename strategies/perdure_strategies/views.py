"""The base of the data that users are handed."""

from pydantic import BaseModel, ConfigDict


class View(BaseModel):
    """A pydantic model, with no methods of Perdure's for users to come to rely on.

    Some are stored inside a `Record`, and their defaults are then part of its format.
    """

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")
