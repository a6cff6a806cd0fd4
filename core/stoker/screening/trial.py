"""Compile the grammar on standard input with xgrammar, within limits, and print what it objects
to. It runs in the engine's environment, so it imports nothing of Stoker's.
"""

import importlib
import resource
import signal
import sys
from pathlib import Path

SECONDS = 20
MORE_BYTES = 2 * 2**30


def main() -> None:
    xgrammar = importlib.import_module("xgrammar")
    vocabulary = xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)], stop_token_ids=[0])
    compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1)
    method = {"json": "compile_json_schema", "regex": "compile_regex", "ebnf": "compile_grammar"}
    text = sys.stdin.buffer.read().decode()
    if (statm := Path("/proc/self/statm")).exists():
        limit = int(statm.read_text().split()[0]) * resource.getpagesize() + MORE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("started", flush=True)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        getattr(compiler, method[sys.argv[1]])(text)
    except RuntimeError as error:
        print(ascii(str(error).strip().partition("\n")[0].partition(": ")[2][:300]))


if __name__ == "__main__":
    main()
