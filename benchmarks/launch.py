"""Start-up time, output speed and memory, beside torchrun and mpirun.

    python benchmarks/launch.py [--repeats N]

Each launcher runs the same two ranks, labels their lines, and has its stdout and stderr sent to files. The launchers
take turns, so a slow moment of the machine does not fall on one of them. Figures are medians.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BIN = Path(sys.executable).parent
LAUNCHERS = {
    "rankrun": [BIN / "rankrun", "-np", "2"],
    "torchrun": [BIN / "torchrun", "--standalone", "--nproc-per-node", "2", "--tee", "3", "--log-dir", "logs"],
    "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "--tag-output", "-np", "2", sys.executable],
}

LINES = 500_000  # for each rank
FLOOD = 200_000
SCRIPTS = {
    "noop": "",
    # Written in blocks, so that the time is the launcher's and not the rank's.
    "blocks": f"""
import sys
for start in range(0, {LINES}, 1000):
    sys.stdout.write("".join([f"step {{n}} loss 0.1234 lr 0.0003\\n" for n in range(start, start + 1000)]))
""",
    "prints": f"""
for n in range({LINES}):
    print(f"step {{n}} loss 0.1234 lr 0.0003")
""",
    "flood": f"""
import os, time
began = time.perf_counter()
for _ in range({FLOOD}):
    os.write(2, b"Read -1, expected 36864, errno = 1\\n")
open(f"took-{{os.getpid()}}", "w").write(str(time.perf_counter() - began))
""",
    "idle": """
import os, time
open(f"rank-{os.getpid()}", "w").close()
while not os.path.exists("go"):
    time.sleep(0.05)
""",
}


def start(launcher, script, folder):
    (folder / "job.py").write_text(SCRIPTS[script])
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
        command = [*LAUNCHERS[launcher], "job.py"]
        return subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)


def finish(process, folder):
    if process.wait():
        sys.exit((folder / "err").read_text()[-2000:])


def wall_time(script, expected_lines=0):
    def measure(launcher, folder):
        began = time.perf_counter()
        finish(start(launcher, script, folder), folder)
        took = time.perf_counter() - began
        lines = (folder / "out").read_bytes().count(b"\n")
        if lines < expected_lines:
            print(f"{launcher} delivered {lines} of {expected_lines} lines", file=sys.stderr)
            assert launcher != "rankrun"
        return took

    return measure


def flood_time(launcher, folder):
    finish(start(launcher, "flood", folder), folder)
    return max(float(path.read_text()) for path in folder.glob("took-*"))


def memory(launcher, folder):
    """The resident sets of all its processes but the ranks. Pages that they share are counted for each."""
    process = start(launcher, "idle", folder)
    while len(ranks := {int(path.name[5:]) for path in folder.glob("rank-*")}) < 2:
        time.sleep(0.05)
    time.sleep(0.5)
    table = subprocess.run(["ps", "-eo", "pid=,ppid=,rss="], capture_output=True, text=True, check=True).stdout
    rows = [tuple(map(int, line.split())) for line in table.splitlines()]
    family = [process.pid]
    for parent in family:
        family += [pid for pid, ppid, _ in rows if ppid == parent and pid not in ranks]
    (folder / "go").touch()
    finish(process, folder)
    return sum(rss for pid, _, rss in rows if pid in family) / 1024


MEASURES = {
    "No-op job (s)": wall_time("noop"),
    "A million lines, written in blocks (s)": wall_time("blocks", 2 * LINES),
    "A million lines, one print each (s)": wall_time("prints", 2 * LINES),
    f"A rank's time for {FLOOD:,} writes to stderr (s)": flood_time,
    "Launcher memory (MiB)": memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    launchers = [name for name, command in LAUNCHERS.items() if shutil.which(command[0])]
    print(f"| | {' | '.join(launchers)} |\n|---{'|---' * len(launchers)}|")
    for title, measure in MEASURES.items():
        results = {name: [] for name in launchers}
        for _ in range(repeats):
            for name in launchers:
                with tempfile.TemporaryDirectory() as folder:
                    results[name].append(measure(name, Path(folder)))
        print(
            f"| {title} | {' | '.join(f'{statistics.median(values):.3g}' for values in results.values())} |", flush=True
        )


if __name__ == "__main__":
    main()
