"""The product, made to tell what it holds. Run as a program, this is `sftpost` itself."""

import asyncio
import ctypes
import gc
import json
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from app.cli import main
from app.units import MIB
from tests.support.memory import memory
from tests.support.programs import wait_until
from tests.support.service import SFTPOST, Service

_REPORT = "usage.json"


class WatchedService(Service):
    def __init__(self, config):
        super().__init__(config, env={"PYTHONMALLOC": "malloc"})  # so that objects are counted too

    def command(self):
        return [sys.executable, "-m", __name__, *super().command()[len(SFTPOST) :]]

    def usage(self):
        """A leak shows in what is allocated. What is resident includes gaps, which come and go."""
        report = self.folder / _REPORT
        report.unlink(missing_ok=True)
        self.process.send_signal(signal.SIGUSR1)
        wait_until(report.exists, what="the report of usage")
        return {
            **json.loads(report.read_text()),
            "resident MiB": memory(self) // MIB,
            "descriptors": psutil.Process(self.pid).num_fds(),
        }

    def counts(self):
        """Metrics by short name, in total and by each label: `failures`, `failures.stall`."""
        counts = Counter()
        for family in text_string_to_metric_families(self.client.get("/metrics").text):
            if family.type != "histogram":
                name = family.name.removeprefix("sftpost_")
                for sample in family.samples:
                    counts[name] += sample.value
                    for value in sample.labels.values():
                        counts[f"{name}.{value}"] += sample.value
        return counts


class _MallInfo(ctypes.Structure):
    """From glibc's malloc.h."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def _report(*_):
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallInfo
    heap = mallinfo()
    allocated = round((heap.uordblks + heap.hblkhd) / MIB, 1)
    draft = Path(f"{_REPORT}.part")
    draft.write_text(json.dumps({"allocated MiB": allocated, "tasks": len(asyncio.all_tasks())}))
    draft.rename(_REPORT)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, _report)
    sys.exit(main())
