"""Runs one start-up trial, as a program: trial_process.py LIBRARY CANDIDATE BASELINE.

It has a process to itself because a kernel may crash, and imports only the standard library
because it must start quickly. It prints the kernels' complaint, if any, and their speed-ups.
"""

import ctypes
import json
import resource
import sys


def main(path: str, candidate: str, baseline: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    compare, speedups = ctypes.CDLL(path).hw_compare, (ctypes.c_double * 4)()
    compare.restype = ctypes.c_char_p
    error = compare(candidate.encode(), baseline.encode(), speedups)
    print(json.dumps([error and error.decode(), list(speedups)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
