"""What a process and its descendants use, from /proc."""

import os
import subprocess
from pathlib import Path


def family(pid):
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()
    return [pid, *(each for child in children for each in family(int(child)))]


def cpu_seconds(pid):
    stats = [Path(f"/proc/{p}/stat").read_text().rpartition(")")[2].split() for p in family(pid)]
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def _mib(pid, name):
    texts = [Path(f"/proc/{each}/status").read_text() for each in family(pid)]
    return sum(int(text.split(f"{name}:")[1].split()[0]) for text in texts) / 1024


def resident_mib(pid):
    return _mib(pid, "VmRSS")


def peak_mib(pid):
    """The sum of each process's own peak."""
    return _mib(pid, "VmHWM")


def forget_peak(pid):
    for each in family(pid):
        Path(f"/proc/{each}/clear_refs").write_text("5")
