"""Our JSON formats as typed models, which read them, write them, and give their JSON Schemas."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field, ValidationError

from ..errors import SteeringError
from .files import check_format, read_json, write_json


def optional(default: Any) -> Any:
    """A field that is left out at its default, so that a file from before the field is saved as it was."""
    return Field(default, exclude_if=lambda value: value == default)


class Document(BaseModel, use_attribute_docstrings=True):
    """A subclass narrows `format` to its name, and gives it and its newest `version` as defaults."""

    format: str
    version: int

    # What to do about a damaged file.
    remedy: ClassVar[str] = "write it again"

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = read_json(path)
        check_format(fields, cls.model_fields["format"].default, cls.model_fields["version"].default, path)
        try:
            return cls.model_validate(fields)
        except ValidationError as errors:
            error = errors.errors()[0]
            place = ".".join(map(str, error["loc"]))
            cause = f"{place!r} is missing" if error["type"] == "missing" else f"{place}: {error['msg']}"
            raise SteeringError(f"{path} is damaged ({cause}); {cls.remedy}") from None

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(by_alias=True))

    @classmethod
    def json_schema(cls) -> dict[str, Any]:
        schema = cls.model_json_schema(mode="serialization")
        required = ["format", "version", *schema.get("required", [])]
        return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "required": required}
