#!/usr/bin/env python3
"""Checks that data_parallel learns, and that several ranks learn what one does.

ranks_agree.py MPIRUN PROGRAM
"""

import math
import os
import re
import subprocess
import sys


def losses(command: list[str], **environment: str) -> list[float]:
    report = subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)
    found = re.findall(r"loss (\S+) +collectives 1 +copied bytes 0$", report, re.MULTILINE)
    if len(found) != len(report.splitlines()):
        sys.exit(f"not one collective without a copy:\n{report}")
    return [float(loss) for loss in found]


def main() -> None:
    mpirun, program = sys.argv[1:]
    alone = losses([program])
    if not alone[-1] < alone[0] / 10:
        sys.exit(f"the loss does not fall: {alone}")
    for ranks, environment in [(2, {}), (4, {}), (4, {"ALIQUOT_WINDOW_BYTES": "0"})]:
        together = losses([mpirun, "-n", str(ranks), program], **environment)
        print(ranks, environment, together)
        if not all(math.isclose(a, b, rel_tol=2e-3) for a, b in zip(alone, together, strict=True)):
            sys.exit(f"one rank has the losses {alone}")


if __name__ == "__main__":
    main()
