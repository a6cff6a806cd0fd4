"""`stoker schema`: its flags. The work is in `schema_commands`."""

from collections.abc import Callable

from stoker.schemas.modes import Kind, Mode
from stoker_cli.flags import Parser, lazy

_SOURCE = "a JSON or YAML file, - for standard input, package.module:Model, or NAME@VERSION"
_MODES = ", ".join(Mode)


def register(add: Callable[..., Parser]) -> None:
    schema = add("schema", help="check schemas, and keep them in the registry")
    commands = schema.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, about: str, prints_json: bool = False) -> Parser:
        parser: Parser = commands.add_parser(
            name, help=about, description=f"{about[0].upper()}{about[1:]}."
        )
        parser.command(lazy("stoker_cli.schema_commands", f"run_{name}"))
        effect = "no effect: the output is JSON" if prints_json else "print JSON, errors included"
        parser.add_argument("--json", action="store_true", help=effect)
        return parser

    def on_registry(
        name: str, about: str, prints_json: bool = False, of_prefixes: bool = True
    ) -> Parser:
        parser = command(name, about, prints_json)
        flag = parser.add_argument
        flag("--url", help="a router's admin port; http://127.0.0.1:29000 if no place is given")
        flag("--admin-token", metavar="TOKEN", help="with --url")
        flag("--redis-url", metavar="URL", help="go straight to the registry in Redis")
        flag("--schemas-dir", metavar="DIR", help="go straight to the registry in this folder")
        if of_prefixes:
            flag("--prefix", action="store_true", help="work on named prefixes, not on schemas")
        return parser

    flag = on_registry(
        "lint",
        "find where the engine differs from a schema; exits with 1 on a warning",
        of_prefixes=False,
    ).add_argument
    flag(
        "sources",
        nargs="+",
        metavar="SCHEMA",
        help=f"{_SOURCE}; or manifests with a SchemaRegistry",
    )
    flag("--strict", action="store_true", help="exit with 1 on advice too")
    flag(
        "--ignore",
        action="extend",
        type=lambda rules: rules.replace(",", " ").split(),
        default=[],
        metavar="RULE,...",
        help="leave out the findings of these rules",
    )
    flag = on_registry(
        "show", "print the text that the engine gets", of_prefixes=False
    ).add_argument
    flag("source", metavar="SCHEMA", help=_SOURCE)
    flag("--inline", action="store_true", help="replace references by what they name")
    flag = on_registry(
        "check", "compare two versions; exits with 1 unless they are compatible", of_prefixes=False
    ).add_argument
    flag("old", metavar="OLD", help=_SOURCE)
    flag("new", metavar="NEW", help="likewise")
    flag(
        "--mode",
        "--compatibility",
        dest="compatibility",
        type=str.lower,
        choices=[m.value for m in Mode],
        default="backward",
        metavar="MODE",
        help=_MODES,
    )
    flag = on_registry("push", "register a version; exits with 1 if it is refused").add_argument
    flag("name", metavar="NAME", help="up to 64 letters, digits, _, . and -")
    flag("source", metavar="SCHEMA", help=_SOURCE)
    flag(
        "--kind",
        type=str.lower,
        choices=[k.value for k in (Kind.JSON, Kind.REGEX, Kind.EBNF)],
        metavar="KIND",
        help="json, regex or ebnf; by default the file's suffix says",
    )
    flag(
        "--compatibility",
        type=str.lower,
        choices=[m.value for m in Mode],
        metavar="MODE",
        help=f"{_MODES}; holds for all later versions of this name too",
    )
    flag(
        "--force",
        action="store_true",
        help="register this one version even if it is not compatible",
    )
    flag("--dry-run", action="store_true", help="run every check, and store nothing")
    reference = "NAME, NAME@VERSION or NAME@sha256:..."
    on_registry("get", "print a version", True).add_argument(
        "reference", metavar="NAME", help=reference
    )
    on_registry("list", "list names and versions")
    for name, about in (
        ("deprecate", "mark a version, so that its bare name prefers another"),
        ("delete", "delete a deprecated version; its number is never used again"),
    ):
        on_registry(name, about).add_argument(
            "reference", metavar="NAME@VERSION", help="the version"
        )
    flag = on_registry("export", "print every schema and prefix", True, False).add_argument
    flag("file", nargs="?", metavar="FILE", help="write it there instead")
    flag = on_registry("import", "add what an export holds", False, False).add_argument
    flag("file", metavar="FILE", help="an export, or - for standard input")
    flag = on_registry("release", "lift a schema's quarantine", False, False).add_argument
    flag("digest", nargs="?", metavar="DIGEST", help="without it, list what is in quarantine")
