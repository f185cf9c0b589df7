#!/usr/bin/env python3
"""Writes docs/reference.md from crds/*.yaml."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Schema = dict[str, Any]

INTRODUCTION = """\
# Resource reference

<!-- Generated from crds/*.yaml by hack/reference.py. Do not edit. -->

Every field of the four kinds. `kubectl explain` gives the same from your cluster. For their use,
see [Jobs on Kubernetes](kubernetes.md), [Attaching](attach.md), [Incidents](incidents.md) and
[Quarantine](quarantine.md).
"""
# Kubernetes documents the fields of its own types.
FOREIGN = {"spec.template": "PodTemplateSpec", "status.conditions[]": "Condition"}
LIMITS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "minLength": "length at least {}",
    "maxLength": "length at most {}",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
}
RULES = "x-kubernetes-validations"
KNOWN = {
    *LIMITS,
    RULES,
    *"default description enum format items nullable properties required title type".split(),
    *("x-kubernetes-list-type", "x-kubernetes-list-map-keys"),
}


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


def limits_of(schema: Schema) -> list[str]:
    if unknown := schema.keys() - KNOWN - {"pattern"}:
        raise ValueError(f"the reference cannot show {unknown}")
    limits = [text.format(int(schema[key])) for key, text in LIMITS.items() if key in schema]
    if "pattern" in schema:
        limits.append(f"matching `{schema['pattern']}`")
    if "enum" in schema:
        limits.append("one of " + ", ".join(f"`{it}`" for it in schema["enum"] if it is not None))
    if schema.get("items", {}).get("type") not in (None, "object"):
        limits += [f"each {limit}" for limit in limits_of(schema["items"])]
    return limits


def table(head: list[str], rows: list[list[str]]) -> list[str]:
    """Leaves out the columns that are empty."""
    used = [n for n in range(len(head)) if any(row[n] for row in rows)]

    def line(row: list[str]) -> str:
        return "| " + " | ".join(" ".join(row[n].split()).replace("|", r"\|") for n in used) + " |"

    return [line(head), "|" + "---|" * len(used), *map(line, rows), ""]


def fields(schema: Schema, part: str) -> list[str]:
    rows = []
    for path, field, required in list(walk(schema["properties"][part], part))[1:]:
        if path.endswith("[]") or path.startswith(tuple(f"{it}." for it in FOREIGN)):
            continue
        default = field.get("default")
        shown = (
            "" if isinstance(default, dict | None) else f"`{json.dumps(default)}`".replace('"', "")
        )
        rows.append(
            [
                f"`{path.removeprefix(f'{part}.')}`",
                type_of(path, field),
                "Required" if required else shown,
                "; ".join(limits_of(field)),
                field["description"],
            ]
        )
    return table(["Field", "Type", "Default", "Limits", "Meaning"], rows)


def rules(schema: Schema) -> list[str]:
    places: dict[str, list[str]] = {}
    for path, field, _ in walk(schema):
        for rule in field.get(RULES, []):
            places.setdefault(rule["message"], []).append(f"`{path}`" if path else "The object")
    rows = [[", ".join(paths), message] for message, paths in places.items()]
    return table(["Where", "The API server refuses it with"], rows) if rows else []


def render() -> str:
    lines = [INTRODUCTION]
    statuses: dict[str, str] = {}
    for path in sorted(ROOT.glob("crds/*.yaml")):
        crd = read_yaml(path.read_text())["spec"]
        (version,) = crd["versions"]
        kind, schema = crd["names"]["kind"], version["schema"]["openAPIV3Schema"]
        scope = "in a namespace" if crd["scope"] == "Namespaced" else "cluster-wide"
        lines += [f"## {kind}", "", schema["description"], ""]
        lines += [f"`apiVersion: {crd['group']}/{version['name']}`, {scope}.", ""]
        lines += [f"### {kind} spec", "", *fields(schema, "spec")]
        if refusals := rules(schema):
            lines += [f"### {kind} rules", "", *refusals]
        if "status" not in schema["properties"]:
            continue
        status = fields(schema, "status")
        first = statuses.setdefault("\n".join(status), kind)
        if first != kind:
            status = [f"The same as [that of `{first}`](#{first.lower()}-status).", ""]
        lines += [f"### {kind} status", "", *status]
    return "\n".join(lines)


if __name__ == "__main__":
    (ROOT / "docs/reference.md").write_text(render())
