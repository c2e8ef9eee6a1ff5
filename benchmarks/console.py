"""CPU time of the console's pages and of the report, on a generated store of a million alerts."""

import asyncio
import time
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks.measurement import Measurement
from benchmarks.subprocesses import run_python
from egowatch.console.server import run_server
from egowatch.snapshots.store import Store

PAGE_PATHS = {
    "first page of the queue": "",
    "middle page of the queue": "?after=0_0.5_0",
    "newest first, one row per alert": "?sort=newest&group=alert",
    "confirmed tabular alerts of one week": (
        "?status=confirmed&detector=tabular&since=1970-03-01&until=1970-03-07"
    ),
    "my cases, of which there are none": "?assigned=mine",
    "unassigned cases above an amount that none reaches": "?assigned=nobody&min_amount=1e9",
    "search for words of a note": "?search=CUSTOMER+spoke",
    "search for an entity": "?search=acct-123456",
    "search with no matches": "?search=nothing",
    "alert list of a case of 100,000 alerts": "?search=case-0&status=all&group=alert",
    "case page of a case of 100,000 alerts": "alerts/alert-10",
    "score history, among 10 million scores": "entity/scores?id=acct-10&focus=200",
    "edges of an inactive entity, among 10 million edges": "entity/events?id=nobody",
    "health page": "health",
}
_GENERATE_STORE_SCRIPT = """
import sys, pathlib
from benchmarks.console_store import generate_store
generate_store(pathlib.Path(sys.argv[1]))
"""
_WRITE_REPORT_SCRIPT = """
import sys, time, pathlib
from egowatch.snapshots.store import Store
from egowatch.console.report import write_report
start_time = time.process_time()
write_report(Store(sys.argv[1]), pathlib.Path(sys.argv[1]), "generated", 0)
print(time.process_time() - start_time)
"""


def run_benchmark() -> list[Measurement]:
    with TemporaryDirectory() as directory:
        # A subprocess generates the store, since the report's would inherit this one's peak memory.
        run_python("-c", _GENERATE_STORE_SCRIPT, directory)
        report_result = run_python("-c", _WRITE_REPORT_SCRIPT, directory)
        with Store(directory) as store:
            page_measurements = asyncio.run(_measure_pages(store))
    workload = "report on 10 million scores, 200,000 labels and a million alerts"
    return [
        *page_measurements,
        Measurement(workload, "CPU s", float(report_result.stdout)),
        Measurement(workload, "peak GB", report_result.peak_memory_gb),
    ]


async def _measure_pages(store: Store) -> list[Measurement]:
    """The HTTP client runs in the server's process, so its CPU time is included."""
    measurements = []
    async with run_server(store, "127.0.0.1", 0) as url, aiohttp.ClientSession() as client:
        for page_name, path in PAGE_PATHS.items():
            request_seconds = []
            for _ in range(5):  # the first requests also compile templates and statements
                start_time = time.process_time()
                async with client.get(url + path, raise_for_status=True) as response:
                    await response.read()
                request_seconds.append(time.process_time() - start_time)
            workload = f"console, a million alerts: {page_name}"
            measurements.append(Measurement(workload, "CPU ms", 1000 * median(request_seconds)))
    return measurements
