#!/usr/bin/env python3
"""Writes the chart's schema and the tables of its README, from values.yaml and its comments.

A value's type is that of its default, unless SHAPES says otherwise. The schema must go on accepting
whatever a released chart has worked with, such as a tag that YAML reads as a number.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

CHART = Path(__file__).resolve().parent.parent / "charts/rankwarden"
MARKER = "<!-- The rest is generated from values.yaml by hack/chart.py. -->\n"


def of(*types: str, **more: Any) -> Schema:
    """Null takes a default away."""
    return {"type": [*types, "null"], **more}


TEXT, COUNT = of("string", "number"), of("integer", minimum=0)
LABELS = of("object", additionalProperties=of("string"))
DURATION = of("string", pattern=r"^ *([0-9][0-9. ]*[A-Za-zµ]+ *)+$")
QUANTITIES = of("object", additionalProperties=TEXT)
RESOURCES = of("object", properties={"requests": QUANTITIES, "limits": QUANTITIES})
PERCENT = r"(100(\.0*)?|[0-9]{1,2}(\.[0-9]*)?|\.[0-9]+)%"

# By the end of a value's path.
SHAPES = {
    "replicas": of("integer", "string", minimum=0, pattern="^[0-9]+$"),
    "leaseSeconds": of("integer", minimum=3),
    "resources": RESOURCES,
    "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never", "", None]},
    "podDisruptionBudget.maxUnavailable": of("integer", "string", minimum=0, pattern="^[0-9]+%$"),
    "quarantine.release": {"enum": ["automatic", "manual", None]},
    "quarantine.maxNodes": of("integer", "string", minimum=0, pattern=f"^([0-9]+|{PERCENT})$"),
    "quarantine.fatalConditions": of("array", items={"type": "string"}),
    "probe.command": of("array", items={"type": ["string", "number", "boolean"]}),
    "podMonitor.interval": of("string", pattern="^([0-9]+(ms|[smhdwy]))*$"),
    "evidence.claimSize": of("string"),
    "gangSchedulers": of(
        "object", additionalProperties={"enum": ["volcano", "kai", "coscheduling", None]}
    ),
    "incidentWebhook.url": of("string", pattern="^(https?://.+)?$"),
    **dict.fromkeys(["wait", "maxWait", "probe.timeout", "maxAge"], DURATION),
    **dict.fromkeys(["labels", "podLabels", "nodeSelector"], LABELS),
    **dict.fromkeys(["annotations", "podAnnotations", "serviceAccountAnnotations"], LABELS),
}
# What a parent chart hands down or switches us by.
FOREIGN = {"global": of("object"), "enabled": of("boolean"), "tags": of("object")}


@dataclass
class Value:
    path: str
    comment: str
    default: list[str]
    children: dict[str, Value] = field(default_factory=dict)

    def shape(self) -> Schema | None:
        return next((it for end, it in SHAPES.items() if f".{self.path}".endswith(f".{end}")), None)

    def leaves(self) -> Iterator[Value]:
        for child in self.children.values():
            yield from child.leaves() if child.children else [child]

    def schema(self) -> Schema:
        about = {"description": self.comment} if self.comment else {}
        if self.children:
            properties = {key: child.schema() for key, child in self.children.items()}
            return about | of("object", additionalProperties=False, properties=properties)
        if not self.comment:
            sys.exit(f"{self.path} needs a comment above it in values.yaml")
        if shape := self.shape():
            return about | shape
        for pattern, shape in [
            ("true|false", of("boolean")),
            ("[0-9]+", COUNT),
            (r"\[\]", of("array", items={"type": "object"})),
            (r"\{\}", of("object")),
            (r'".*"|[a-z].*', TEXT),
        ]:
            if re.fullmatch(pattern, " ".join(self.default)):
                return about | shape
        sys.exit(f"{self.path} needs an entry in SHAPES")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", nargs="?", type=Path, default=CHART)
    chart = parser.parse_args().chart
    root = read((chart / "values.yaml").read_text())
    schema: Schema = {"$schema": "http://json-schema.org/draft-07/schema#"} | root.schema()
    schema["properties"] |= FOREIGN
    schema["patternProperties"] = {"^x-": {}}
    # Lists of words stay on one line.
    text = re.sub(r"\[\n[^][{}]*\]", unfold, json.dumps(schema, indent=2))
    (chart / "values.schema.json").write_text(text + "\n")
    head = (chart / "README.md").read_text().split(MARKER)[0]
    (chart / "README.md").write_text(head + MARKER + tables(root))


def read(text: str) -> Value:
    """YAML's readers drop comments. This one knows block maps, indented by two, and no more."""
    open_values, comment = [Value("", "", [])], list[str]()
    for line in text.splitlines():
        words, depth = line.strip(), (len(line) - len(line.lstrip())) // 2
        if words.startswith("#"):
            comment.append(words[1:].strip())
            continue
        last = open_values[-1]
        if words and depth >= len(open_values) - 1 and (last.default or last.shape()):
            last.default.append(words)
        elif key := re.fullmatch(r"(\w+):(?: (.+))?", words):
            del open_values[depth + 1 :]
            path = f"{open_values[-1].path}.{key[1]}".lstrip(".")
            value = Value(path, " ".join(comment), [key[2]] if key[2] else [])
            open_values[-1].children[key[1]] = value
            open_values.append(value)
        elif words:
            sys.exit(f"cannot read this line of values.yaml: {words}")
        comment = []
    return open_values[0]


def unfold(found: re.Match[str]) -> str:
    return json.dumps(json.loads(found[0]))


def tables(root: Value) -> str:
    def table(title: str, about: str, values: list[Value]) -> str:
        rows = ["| Value | Default | Meaning |", "|---|---|---|"]
        for value in values:
            default = ", ".join(f"`{line.removeprefix('- ')}`" for line in value.default)
            rows.append(f"| `{value.path}` | {default} | {value.comment} |")
        return "\n" + "\n\n".join(filter(None, [f"## {title}", about, "\n".join(rows)])) + "\n"

    values = root.children.values()
    groups = [table(f"`{it.path}`", it.comment, list(it.leaves())) for it in values if it.children]
    return table("The operator", "", [it for it in values if not it.children]) + "".join(groups)


if __name__ == "__main__":
    main()
