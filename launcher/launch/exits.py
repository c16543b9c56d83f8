"""How ranks ended, from what rank.sh reports."""

import re
import signal

from launcher.runs.diagnosis import Ending

REPORT = re.compile(r"rank (\d+) on (\S+) ended with status (\d+): (.*)")
STEP = re.compile(r"After step (\d+): ")  # how the trainer starts its last line


def reported(lines: list[bytes]) -> list[Ending]:
    endings = []
    for match in filter(None, (REPORT.search(line.decode(errors="replace")) for line in lines)):
        status, step = int(match[3]), STEP.match(match[4])
        if 0 < status - 128 < signal.NSIG:  # as a shell reports a signal
            status = 128 - status
        endings.append(Ending(status, int(match[1]), match[2], match[4].strip(), int(step[1]) if step else None))
    return endings
