"""Runs torch_fault.py under the `allring` command that is given, and checks what rank 0 does."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

CAUSES = {
    "kill": r"rank 1 \(pid \d+ on \S+\) died",
    "shape": r"rank 1 called #\d+ all-reduce\(999 x",
}
# Each rank reports its own status, so that the launcher does not end the other.
RANK = ["sh", "-c", '"$@"; echo "status $?"', "sh", sys.executable]


def check(fault, blocking, style):
    script = Path(__file__).with_name("torch_fault.py")
    # PyTorch's watchdog otherwise lingers for a minute, to write a dump.
    variables = {"TORCH_NCCL_BLOCKING_WAIT": blocking, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    output = subprocess.run(
        [
            "timeout",
            "60",
            sys.argv[1],
            "run",
            "--nccl",
            "-n",
            "2",
            "--",
            *RANK,
            script,
            fault,
            style,
        ],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    ).stdout
    own = "\n".join(line for line in output.splitlines() if line.startswith("[0]"))
    named = re.search(rf"(\d{{4}}-\S+Z) .*allring WARN .*{CAUSES[fault]}", own)
    status = re.search(r"status ([1-9]\d*)", own)
    assert named and status and "step 1 gave -4.0" in own and "step 2" not in own, output
    assert blocking == "0" or re.search(rf"raised: (?s:.*){CAUSES[fault]}", own), output
    faulted = float(re.search(r"fault at (\S+)", output)[1])
    delay = datetime.fromisoformat(named[1]).timestamp() - faulted
    way = f"{fault}, {style}, blocking wait {blocking}"
    return f"{way}: named after {delay:.3f} s, exit status {status[1]}"


with ThreadPoolExecutor() as pool:
    ways = [("0", "sync"), ("1", "sync"), ("1", "async")]
    for run in [pool.submit(check, fault, *way) for fault in CAUSES for way in ways]:
        print(run.result())
