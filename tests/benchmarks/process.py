"""What this process holds, as Linux tells it."""

import gc
import os
from pathlib import Path


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text(encoding="utf-8").split()[1]) * os.sysconf("SC_PAGE_SIZE")


def open_files():
    return len(os.listdir("/proc/self/fd"))
