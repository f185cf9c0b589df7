#!/usr/bin/env python3
"""Writes docs/reference/resources.md from crds/*.yaml."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Schema = dict[str, Any]

INTRODUCTION = """\
# Custom resources

<!-- Generated from crds/*.yaml by hack/reference.py. Do not edit. -->

This page describes the fields that you write, and lists those that the operator writes. For every
field's description, run `kubectl explain`, as in `kubectl explain nccljob.status`.
The [CRDs](../../crds) also have the limits and validation rules.
"""
# Kubernetes documents the fields of its own types.
FOREIGN = {"spec.template": "PodTemplateSpec", "status.conditions[]": "Condition"}
# The kinds whose spec users write, and the fields in it that they do not.
WRITTEN_BY_USERS = {"NcclJob": (), "NodeQuarantine": ("incident",)}


def read_yaml(text: str) -> Any:
    """Reads the YAML that `rankwarden crd` writes, and no other, so as to need no package."""
    lines = [line for line in text.splitlines() if not line.startswith("#")][::-1]

    def depth() -> int:
        return len(lines[-1]) - len(lines[-1].lstrip()) if lines else -1

    def scalar(text: str, parent: int) -> Any:
        if text in ("|", "|-"):
            block = []
            while lines and (depth() > parent or not lines[-1]):
                block.append(lines.pop()[parent + 2 :])
            return "\n".join(block)
        if text.startswith("'"):
            return text[1:-1].replace("''", "'")
        try:
            return json.loads(text)
        except ValueError:
            return text

    def node() -> Any:
        here = depth()
        if lines[-1].startswith("- ", here):
            items = []
            while depth() == here and lines[-1].startswith("- ", here):
                rest = lines.pop()[here + 2 :]
                if re.match(r"[\w-]+:( |$)", rest):
                    lines.append(" " * (here + 2) + rest)
                    items.append(node())
                else:
                    items.append(scalar(rest, here))
            return items
        fields = {}
        while depth() == here:
            key, _, value = lines.pop().strip().partition(":")
            fields[key] = scalar(value.strip(), here) if value else node()
        return fields

    document = node()
    if lines:
        raise ValueError(f"cannot read the line {lines[-1]!r}")
    return document


def walk(
    schema: Schema, path: str = "", required: bool = False
) -> Iterator[tuple[str, Schema, bool]]:
    yield path, schema, required
    for name, field in schema.get("properties", {}).items():
        yield from walk(field, f"{path}.{name}".lstrip("."), name in schema.get("required", []))
    if "items" in schema:
        yield from walk(schema["items"], f"{path}[]")


def type_of(path: str, schema: Schema) -> str:
    if path in FOREIGN:
        return FOREIGN[path]
    if "items" in schema:
        return "list of " + type_of(f"{path}[]", schema["items"])
    return "time" if schema.get("format") == "date-time" else str(schema["type"])


def table(schema: Schema, without: tuple[str, ...]) -> list[str]:
    """A row for each field of a spec."""
    lines = ["| Field | Type | Meaning |", "|---|---|---|"]
    for path, field, required in list(walk(schema, "spec"))[1:]:
        name = path.removeprefix("spec.")
        is_foreign = path.startswith(tuple(f"{it}." for it in FOREIGN))
        if path.endswith("[]") or is_foreign or name.startswith(without):
            continue
        meaning = " ".join(field["description"].split()).replace("|", r"\|")
        if required:
            meaning += " Required."
        elif not isinstance(default := field.get("default"), dict | None):
            meaning += f" By default `{json.dumps(default)}`.".replace('"', "")
        lines.append(f"| `{name}` | {type_of(path, field)} | {meaning} |")
    return [*lines, ""]


def names(schema: Schema, path: str) -> list[str]:
    """A list item with the names of an object's fields, and one for each object within it."""
    return [
        f"- `{place}`: " + ", ".join(f"`{name}`" for name in field["properties"])
        for place, field, _ in walk(schema, path)
        if "properties" in field and place not in FOREIGN
    ]


def render() -> str:
    lines = [INTRODUCTION]
    statuses: dict[str, str] = {}
    for path in sorted(ROOT.glob("crds/*.yaml")):
        crd = read_yaml(path.read_text())["spec"]
        (version,) = crd["versions"]
        kind, schema = crd["names"]["kind"], version["schema"]["openAPIV3Schema"]
        scope = "namespaced" if crd["scope"] == "Namespaced" else "cluster-scoped"
        lines += [f"## {kind}", "", schema["description"], ""]
        lines += [f"`apiVersion: {crd['group']}/{version['name']}`, {scope}.", ""]
        spec = schema["properties"]["spec"]
        if kind in WRITTEN_BY_USERS:
            lines += table(spec, without=WRITTEN_BY_USERS[kind])
            for name in WRITTEN_BY_USERS[kind]:
                lines += names(spec["properties"][name], f"spec.{name}")
        else:
            lines += names(spec, "spec")
        if "status" in schema["properties"]:
            status = names(schema["properties"]["status"], "status")
            first = statuses.setdefault("\n".join(status), kind)
            same = f"- `status`: as for [`{first}`](#{first.lower()})"
            lines += status if first == kind else [same]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    (ROOT / "docs/reference/resources.md").write_text(render())
