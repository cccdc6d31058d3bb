"""The `allring` command, which is a binary in the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these, and the ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    command = Path(__file__).with_name("bin") / "allring"
    os.execv(command, [str(command), *sys.argv[1:]])


if __name__ == "__main__":
    main()
