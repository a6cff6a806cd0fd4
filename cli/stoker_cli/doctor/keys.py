"""Would a router take this keys file?"""

from pathlib import Path

from stoker.errors import StokerError
from stoker.runtime.checks import Check, Level
from stoker_router.tenancy import keys_file


def check_keys_file(path: Path) -> Check:
    subject = f"The keys file {path}"
    try:
        keys = keys_file.parse(keys_file.read(path))
    except StokerError as error:
        fix = "Correct it. A router does not start with it, and one that runs keeps its old keys."
        return Check(Level.ERROR, "keys_file", subject, f"cannot be used: {error}", fix)
    if not keys:
        return Check(Level.WARNING, "keys_file", subject, "lets nobody in", "Give a tenant a key.")
    tenants = {name or digest for digest, (name, _) in keys.items()}
    finding = f"has {_counted(len(keys), 'key')} of {_counted(len(tenants), 'tenant')}"
    return Check(Level.OK, "keys_file", subject, finding)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
