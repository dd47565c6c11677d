import inspect
import platform
import subprocess
import sys

import pytest

from pcformer.training.hardware import reuse_freed_memory

FAULTS = """
import ctypes, platform, resource, sys
exec(sys.argv[1])
if sys.argv[2] == "reuse":
    reuse_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**20 for _ in range(64)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is tuned.")
def test_freed_pages_are_not_faulted_in_again():
    command = [sys.executable, "-c", FAULTS, inspect.getsource(reuse_freed_memory)]  # Importing it takes seconds.
    usual, reusing = (int(subprocess.check_output([*command, mode])) for mode in ("usual", "reuse"))
    assert reusing < usual / 10
