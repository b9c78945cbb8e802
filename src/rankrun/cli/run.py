"""rankrun run"""

from __future__ import annotations

import os

from rankrun.cli import arguments, jobspec
from rankrun.control.launch import launch
from rankrun.errors import UsageError


def main(words: list[str]) -> int:
    try:
        choices, program = arguments.scan(words)
    except arguments.HelpWanted:
        from rankrun.cli import help

        print(help.text(), end="")
        return 0
    if not program:
        raise UsageError("no program was given. Try rankrun -np 2 train.py, or see rankrun --help.")
    arguments.add_environment(choices, os.environ)
    return launch(*jobspec.build(choices, program, os.environ))
