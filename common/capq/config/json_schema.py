"""The JSON Schema of a configuration file, as an editor reads the file.

pydantic describes the values after they are parsed. The loader takes more: any scalar as text, `${NAME}` for
any scalar, units, one text for a list, a bare URL for a replica, a pool's name for a target,
a list of targets for a model, and null for a key that is left out.
"""

from __future__ import annotations

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from capq.config import values
from capq.config.models import ModelConfig, TargetConfig
from capq.config.pools import ReplicaConfig
from capq.config.quantities import DURATION_PATTERN, SIZE_PATTERN, any_case
from capq.config.schema import Config

_SCALARS = ["string", "number", "boolean"]
_VARIABLE = r"\$\{\w+(:-[^}]*)?\}"
_INTEGER = r"^\s*\+?\d[\d_]*(\.0+)?\s*$"
_NUMBER = r"^\s*\+?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"
_BOOLEAN = f"^([01]|{any_case(['true', 'false', 'yes', 'no', 'on', 'off', 't', 'f', 'y', 'n'])})$"
# pydantic does not translate the bounds of a value that has a BeforeValidator into JSON Schema's names.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "le": "maximum", "multiple_of": "multipleOf"}


def schema_text() -> str:
    schema = Config.model_json_schema(schema_generator=_AsWritten)
    heading = {"$schema": _AsWritten.schema_dialect, "title": "capq configuration"}
    return json.dumps(heading | schema | heading, indent=1) + "\n"


def _or_text(schema: JsonSchemaValue, kinds: list[str], pattern: str) -> JsonSchemaValue:
    return schema | {"type": [*kinds, "string"], "pattern": f"{pattern}|{_VARIABLE}"}


def _or_null(schema: JsonSchemaValue) -> JsonSchemaValue:
    if "type" in schema:
        kinds = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        return schema | {"type": list(dict.fromkeys([*kinds, "null"]))}
    if "$ref" in schema:
        return {"anyOf": [{"$ref": schema.pop("$ref")}, {"type": "null"}]} | schema
    return schema | {"anyOf": [*(c for c in schema["anyOf"] if c != {"type": "null"}), {"type": "null"}]}


class _AsWritten(GenerateJsonSchema):
    """Widens each of pydantic's types to the spellings that the loader accepts."""

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": _SCALARS}

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return _or_text(super().int_schema(schema), ["integer"], _INTEGER)

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return _or_text(super().float_schema(schema), ["number"], _NUMBER)

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [{"type": "boolean"}, {"enum": [0, 1]}, _or_text({}, [], _BOOLEAN)]}

    def literal_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [{"enum": schema["expected"]}, {"type": "string", "pattern": _VARIABLE}]}

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return _or_null(self.generate_inner(schema["schema"]))

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        described = {_BOUNDS.get(key, key): value for key, value in super().default_schema(schema).items()}
        if "items" in described and "maxLength" in described:
            described["maxItems"] = described.pop("maxLength")
        if described.get("default") is None or isinstance(described["default"], dict):
            described.pop("default", None)  # A section's keys show their own defaults.
        return _or_null(described)

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().dict_schema(schema)
        return described | {"additionalProperties": _or_null(described["additionalProperties"])}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        described, read = super().function_before_schema(schema), schema["function"]["function"]
        if read is values.listed:
            return described | {"type": ["array", *_SCALARS]}
        if read is values.as_seconds:
            return _or_text(described, ["number"], DURATION_PATTERN)
        if read is values.as_bytes:
            return _or_text(described, ["number"], SIZE_PATTERN)
        return described

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().model_schema(schema)
        if schema["cls"] is ModelConfig:
            targets: JsonSchemaValue = described["properties"]["targets"]
            return targets | described | {"type": ["object", "array"]}
        has_short_form = schema["cls"] in (ReplicaConfig, TargetConfig)
        return described | {"type": ["object", "string"]} if has_short_form else described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
