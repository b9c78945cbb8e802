"""--help for `run` and `plan`."""

from __future__ import annotations

import argparse
from collections.abc import Iterable

from rankrun.cli.options import GROUPS, Option

USAGE = "rankrun [run] [OPTIONS] PROGRAM [ARGS...]"
DESCRIPTION = """\
Start a distributed training job. A .py file or -m MODULE runs under this Python;
anything else runs as given. Everything after PROGRAM belongs to it.

  rankrun -np 2 train.py               two ranks on this machine
  rankrun -H n1:8,n2:8 train.py        sixteen ranks over ssh

other commands, each with its own --help:
  rankrun runs                         list past and running jobs
  rankrun logs [RUN]                   show a job's output
  rankrun --version"""


class _Layout(argparse.RawDescriptionHelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        return ", ".join(action.option_strings) + (f" {action.metavar}" if action.metavar else "")


def text(usage: str = USAGE, description: str = DESCRIPTION, extra: Iterable[Option] = ()) -> str:
    parser = argparse.ArgumentParser(
        usage=usage,
        description=description,
        add_help=False,
        formatter_class=lambda prog: _Layout(prog, max_help_position=34),
    )
    for title, options in {"this command": list(extra), **GROUPS}.items():
        group = parser.add_argument_group(title)
        for option in options if title else ():
            flags = [flag for flag in option.flags.split() if flag not in ("--np", "--num-proc", "-hostfile")]
            if option.metavar:
                group.add_argument(*flags, metavar=option.metavar, help=option.help)
            else:
                group.add_argument(*flags, action="store_true", help=option.help)
    return parser.format_help()
