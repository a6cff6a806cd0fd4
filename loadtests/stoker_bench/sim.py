"""`python -m stoker_bench.sim` is another name for `python -m stoker_sim`; values files use it."""

import runpy

if __name__ == "__main__":
    runpy.run_module("stoker_sim", run_name="__main__")
