import sys

from stoker_bench.processes import Process

CHATTER = """
import os
os.write(1, b"first\\n")
for _ in range(100_000):
    os.write(1, b".")
"""


def test_the_output_of_a_child_that_is_still_writing_is_read_from_its_start():
    with Process("a chatterer", [sys.executable, "-c", CHATTER]) as chatterer:
        chatterer.wait_until(chatterer.output)
        while chatterer.child.poll() is None:
            assert chatterer.output().startswith("first\n")
        assert chatterer.output() == "first\n" + "." * 100_000
