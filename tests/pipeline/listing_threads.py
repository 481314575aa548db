"""`python -m s4ext`, and then the names of the threads that it left running."""

import gc
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    # A collection that happens to come in time must not be what ends them.
    gc.disable()
    try:
        runpy.run_module("s4ext", run_name="__main__")
    finally:
        names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
        sys.stderr.write(f"threads left: {names}\n")
