"""What watching costs a training step.

    python benchmarks/watching.py [--seconds 30]

A difference of under 1% drowns in the noise between two runs. So this adds up, during one run of the example, all
the CPU time that is not the script's: the launcher's processes and the hook's threads, as a share of the ranks' own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = Path(__file__).resolve().parent.parent / "examples/train.py"


def threads(pid):
    return sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda task: int(task.name))


def cpu_seconds(tasks):
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=30)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rankrun", "-np", "2", TRAIN, "--steps", "1000000000", "--every", "1000"]
        job = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        try:
            job.stdout.readline()
            events = map(json.loads, next(Path(folder).glob(".rankrun/*/events.jsonl")).read_text().splitlines())
            ranks = next(event["pids"] for event in events if event["event"] == "spawn")
            worker = parent(ranks[0])
            groups = {
                "launcher": [task for pid in (job.pid, parent(worker), worker) for task in threads(pid)],
                "hook": [threads(pid)[1] for pid in ranks],  # the first thread that a rank starts
                "ranks": [task for pid in ranks for task in threads(pid)],
            }
            before = {name: cpu_seconds(tasks) for name, tasks in groups.items()}
            time.sleep(seconds)
            used = {name: cpu_seconds(tasks) - before[name] for name, tasks in groups.items()}
        finally:
            job.terminate()
            job.communicate()
    for name in ("hook", "launcher"):
        print(f"{name}: {used[name] / used['ranks']:.2%} of the ranks' CPU time")


if __name__ == "__main__":
    main()
