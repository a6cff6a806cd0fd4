"""Print every public name, one on each line: `python surface.py CHECKOUT`.

It runs on whichever release is on the path, so it imports only what every release has.
"""

import argparse
import dataclasses
import enum
import inspect
import json
import sys
from importlib import import_module
from itertools import count
from pathlib import Path

import yaml

from stoker_cli.flags import variable_for
from stoker_cli.main import build_parser


def commands(parser):
    yield f"command {parser.prog}"
    places = count()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from commands(child)
        elif not action.option_strings:
            yield f"argument {parser.prog} {(place := next(places))}"
            if action.required:
                yield f"required {parser.prog} {place}"
        elif action.dest != "help":
            for flag in action.option_strings:
                yield f"flag {parser.prog} {flag}"
                if action.nargs in ("+", "*"):
                    yield f"flag {parser.prog} {flag} (takes several)"
            yield f"variable {parser.prog} {variable_for(action)}"


def metrics(service):
    for metric, labels in import_module(f"stoker_{service}.metrics").Metrics().labelled:
        (family,) = metric.describe()
        yield f"metric {service} {family.name} {family.type}"
        yield from (f"label {service} {family.name} {label}" for label in labels)


def fields(path, schema, root):
    """Each field of a JSON Schema, with the words that it may hold."""
    if not isinstance(schema, dict):
        return
    yield path
    yield from (f"{path} = {word}" for word in schema.get("enum", ()))
    below = [(f"{path}.{name}", part) for name, part in schema.get("properties", {}).items()]
    below += [(path, part) for kind in ("anyOf", "allOf") for part in schema.get(kind, ())]
    any_name = [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]
    below += [(f"{path}[]", schema.get("items")), *((f"{path}.*", part) for part in any_name)]
    if "$ref" in schema:
        _, section, name = schema["$ref"].split("/")
        below.append((path, root[section][name]))
    for place, part in below:
        yield from fields(place, part, root)


def chart(folder):
    values = json.loads((folder / "values.schema.json").read_text())
    yield from fields("value ", values, values)
    for file in (folder / "crds").iterdir():
        spec = yaml.safe_load(file.read_text())["spec"]
        for version in spec["versions"]:
            kind = f"resource {spec['group']}/{version['name']} {spec['names']['kind']}"
            yield from fields(kind, version["schema"]["openAPIV3Schema"], {})


def parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"parameter {name} {each.name} at {place}"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"parameter {name} {'*' if each.kind is each.VAR_POSITIONAL else '**'}"
        else:
            yield f"parameter {name} {each.name}"
            if each.default is each.empty:
                yield f"required {name} {each.name}"


def library(name, thing):
    yield f"name {name}"
    if inspect.isfunction(thing):
        yield from parameters(name, thing)
    elif isinstance(thing, enum.EnumType):
        yield from (f"name {name}.{member.name} = {member.value}" for member in thing)
    elif inspect.isclass(thing):
        if dataclasses.is_dataclass(thing):
            yield from (f"name {name}.{field.name}" for field in dataclasses.fields(thing))
        if hasattr(thing, "_fields"):
            yield from parameters(name, thing)
        ours = [base for base in thing.__mro__ if base.__module__.startswith("stoker.")]
        for member in {member for base in ours for member in vars(base)}:
            if not member.startswith("_") or member in ("__init__", "__enter__", "__aenter__"):
                yield from library(f"{name}.{member}", getattr(thing, member))


def surface(checkout):
    names = {*commands(build_parser()), *metrics("router"), *metrics("operator")}
    names.update(chart(checkout / "charts/stoker"))
    for module in map(import_module, ("stoker.client", "stoker.schemas")):
        for name in module.__all__:
            names.update(library(f"{module.__name__}.{name}", getattr(module, name)))
    return {name.strip() for name in names}


if __name__ == "__main__":
    print(*sorted(surface(Path(sys.argv[1]))), sep="\n")
