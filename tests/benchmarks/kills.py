"""Kills a loaded host at random moments, in its recovery too, then looks for anything lost or done twice.

python -m tests.benchmarks.kills [--kills 500] [--store folder|sqlite|CONNINFO] [--seed 0]
"""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import anyio

from reactor import FolderStore, ReactorWarning
from reactor_handlers.stores import PostgresStore, SQLiteStore
from tests import traffic
from tests.samples import ROOT

LIVES_PER_SESSION = 3  # After that, only a start-up's resume can finish a session's last turn.


def store_in(folder, kind):
    if kind == "folder":
        return FolderStore(folder / "store")
    if kind == "sqlite":
        return SQLiteStore(folder / "store.db")
    return PostgresStore(kind, prefix=f"kills_{folder.name[-8:]}")


async def host(folder, kind, life):
    warnings.simplefilter("ignore", ReactorWarning)  # Torn last lines are expected.
    pool = traffic.paying_agent(folder).sessions(
        store_in(folder, kind), max_running=traffic.CLIENTS - 2, idle_timeout=0.005
    )
    async with pool as sessions, anyio.create_task_group() as clients:
        print("up", flush=True)
        for number in range(traffic.CLIENTS):
            id = f"s{life // LIVES_PER_SESSION}-{number}"
            clients.start_soon(traffic.client, sessions, folder, id, f"m{life}")


async def audit(folder, kind):
    store = store_in(folder, kind)
    async with contextlib.nullcontext() if kind == "folder" else store:
        return await traffic.audit(store, folder)


def run(kills, kind, seed=0):
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore", ReactorWarning)
        for life in range(kills):
            command = [sys.executable, "-m", __spec__.name, "--store", kind, "--host", name, str(life)]
            with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
                try:
                    assert process.stdout.readline(), "the host did not start"
                    time.sleep(chance.uniform(0, 0.02 if life % 4 == 3 else 0.4))
                    assert process.poll() is None, "the host ended by itself"
                finally:
                    process.kill()
        return anyio.run(audit, Path(name), kind)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--store", default="folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--host", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.host:
        anyio.run(host, Path(options.host[0]), options.store, int(options.host[1]))
    counts, faults = run(options.kills, options.store, options.seed)
    print(f"{options.kills} kills; {counts['resumed']} turns resumed")
    print(f"{counts['accepted']} messages accepted; {counts['started']} tools started")
    print(f"{len(faults)} faults", *faults[:20], sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
