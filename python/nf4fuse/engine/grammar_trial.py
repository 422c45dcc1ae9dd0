"""A program that compiles the grammar on its standard input, and prints any error.

A few kilobytes of schema can keep llguidance busy for minutes, or overflow its stack. So each
schema is first tried here, in a process that may die.
"""

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

_SECONDS = 2  # of CPU time, in which it cannot take more than a few hundred megabytes
_STACK_BYTES = 2**20  # less than that of any thread which will compile it again


def _compile() -> None:
    from llguidance import LLMatcher

    sys.stdout.buffer.write(LLMatcher.validate_grammar(sys.stdin.buffer.read().decode()).encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS, _SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor(1).submit(_compile).result()  # an error there must fail the process
