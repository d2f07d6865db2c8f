"""What a tool's JSON Schema says about nulls in its arguments."""

from dataclasses import dataclass
from typing import Any

JsonObject = dict[str, Any]


def as_object(value: Any) -> JsonObject:
    """A data set's schema may be malformed. Whatever is not an object then says nothing."""
    return value if isinstance(value, dict) else {}


def properties_of(schema: JsonObject) -> JsonObject:
    return as_object(schema.get("properties"))


@dataclass(frozen=True)
class ValueSchema:
    """The schemas that describe one value in a call's arguments. There are several under `anyOf` and the like."""

    schemas: list[JsonObject]
    root: JsonObject
    """The schema of all the arguments, which each `$ref` points into."""

    @classmethod
    def of_arguments(cls, root: JsonObject) -> "ValueSchema":
        return cls._expanded([root], root)

    @classmethod
    def _expanded(cls, given: list[Any], root: JsonObject) -> "ValueSchema":
        """Follows references and choices, with which Pydantic writes nested and optional models."""
        found: dict[int, JsonObject] = {}
        pending = list(given)
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in found:  # References may form a cycle.
                continue
            found[id(schema)] = schema
            pending.append(_referred_to(schema.get("$ref"), root))
            for key in "anyOf", "oneOf", "allOf":
                if isinstance(schema.get(key), list):
                    pending += schema[key]
        return cls(list(found.values()), root)

    def of_field(self, name: str) -> "ValueSchema":
        given = [properties_of(schema).get(name, schema.get("additionalProperties")) for schema in self.schemas]
        return self._expanded(given, self.root)

    def of_items(self) -> "ValueSchema":
        return self._expanded([schema.get("items") for schema in self.schemas], self.root)

    def allows_null(self) -> bool:
        return any(map(_allows_null, self.schemas))

    def lacks_field(self, name: str) -> bool:
        """Whether the value is an object whose fields are all listed, and `name` is none of them."""
        return bool(self.schemas) and all(_lacks_field(schema, name) for schema in self.schemas)


def _referred_to(reference: Any, root: JsonObject) -> Any:
    """The part of `root` that a reference such as `#/$defs/Port` names. None for any other reference."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    part: Any = root
    for key in reference.split("/")[1:]:
        part = as_object(part).get(key)
    return part


def _allows_null(schema: JsonObject) -> bool:
    types = schema.get("type")
    if types == "null" or (isinstance(types, list) and "null" in types):
        return True
    values = schema.get("enum")
    return schema.get("nullable") is True or (isinstance(values, list) and None in values)


def _lacks_field(schema: JsonObject, name: str) -> bool:
    takes_others = schema.get("additionalProperties") not in (None, False)
    return "properties" in schema and name not in properties_of(schema) and not takes_others
