"""Reads and writes the YAML of recipes, with bounded size and nesting."""

import io
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter

MAX_FILE_BYTES = 2**17
MAX_EXPANDED_SIZE = 2 * MAX_FILE_BYTES  # In nodes and characters, with every alias expanded.
MAX_DEPTH = 16
BOOLEAN_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
EMPTY = object()  # The value of a key that has none, as distinct from an explicit `null`.


class UnquotedBoolean(str):
    """An unquoted `yes`, `no`, `on` or `off`: a boolean in YAML 1.1, and a string in YAML 1.2."""


class _Constructor(SafeConstructor):
    def construct_null(self, node: ScalarNode) -> Any:
        return None if node.value else EMPTY

    def construct_string(self, node: ScalarNode) -> str:
        text = self.construct_scalar(node)
        return UnquotedBoolean(text) if not node.style and text.lower() in BOOLEAN_WORDS else text


class _Representer(SafeRepresenter):
    def represent_string(self, text: str) -> ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if text.lower() in BOOLEAN_WORDS else None)


_Constructor.add_constructor("tag:yaml.org,2002:null", _Constructor.construct_null)
_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_string)
_Representer.add_representer(str, _Representer.represent_string)


def _check_expanded_size(content: bytes) -> None:
    """Measures the document from parser events, which needs neither recursion nor the expansion of aliases."""
    size = 0
    open_collections: list[tuple[str | None, int]] = []  # The anchor of each, and `size` at its start.
    anchor_sizes: dict[str | None, int] = {}
    for event in YAML(typ="safe", pure=True).parse(content):
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, size))
            size += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start_size = open_collections.pop()
            anchor_sizes[anchor] = size - start_size
        elif isinstance(event, events.ScalarEvent):
            anchor_sizes[event.anchor] = 1 + len(event.value)
            size += anchor_sizes[event.anchor]
        elif isinstance(event, events.AliasEvent):
            size += anchor_sizes.get(event.anchor, 0)
        if len(open_collections) > MAX_DEPTH:
            raise ValueError(f"line {event.start_mark.line + 1} is nested deeper than {MAX_DEPTH} levels.")
        if size > MAX_EXPANDED_SIZE:
            raise ValueError(f"its aliases expand to over {MAX_EXPANDED_SIZE:,} characters.")


def _check_depth(value: Any, depth: int = 0) -> None:
    """Aliases can nest deeper than the text does, or form a cycle."""
    if isinstance(value, dict | list | tuple):
        if depth >= MAX_DEPTH:
            raise ValueError(f"its aliases are recursive or nested deeper than {MAX_DEPTH} levels.")
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def parse_yaml(content: bytes, name: str) -> Any:
    """The document's data, which can contain `EMPTY` and `UnquotedBoolean`. Errors refer to it by `name`."""
    try:
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes.")
        _check_expanded_size(content)
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _Constructor
        data = yaml.load(content)
        _check_depth(data)
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:  # Tags raise built-in errors.
        raise ValueError(f"Cannot read {name}: {str(error).replace('<byte string>', name)[:600]}") from error
    return data


def replace_empty(value: Any, delete_keys: bool) -> Any:
    """Replaces `EMPTY` with `None`, or with `delete_keys` deletes the keys that have it."""
    if isinstance(value, dict):
        items = [(key, item) for key, item in value.items() if not (delete_keys and item is EMPTY)]
        return {key: replace_empty(item, delete_keys and key != "env_kwargs") for key, item in items}
    if isinstance(value, list):
        return [replace_empty(item, delete_keys) for item in value]
    return None if value is EMPTY else value


def format_yaml(data: Any) -> str:
    """Block-style YAML that `parse_yaml` reads back unchanged."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.sort_base_mapping_type_on_output = _Representer, False, False  # type: ignore[assignment]
    yaml.dump(data, text)
    return text.getvalue()
