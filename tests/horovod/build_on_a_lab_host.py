"""Has `rankrun setup` build real Horovod, over ssh, on lab hosts that have no network: VENV WHEELS"""

import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from harness import RANKRUN, base_environment
from lab import Lab

venv, wheels = (Path(word).resolve() for word in sys.argv[1:])
with Lab(nodes=2) as lab:
    flags = ["--torch", "2.13", "--tensorflow", "2.15", "--mpi", "--horovod", "--venv", venv, "--wheels", wheels]
    command = [*lab["login"].enter(lab.root), *RANKRUN, "setup", "-H", "n1,n2", *flags, "--apply"]
    status = subprocess.run(command, env=base_environment(lab.root), stdin=subprocess.DEVNULL).returncode
sys.exit(status)
