"""The base class of all config sections."""

from pydantic import BaseModel, ConfigDict


class ConfigSection(BaseModel):
    """Immutable, and rejects unknown keys. A field's docstring is its entry in `docs/configuration.md`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )
