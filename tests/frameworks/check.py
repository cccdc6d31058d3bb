"""Runs each program on allring, and most on Gloo too, to compare. See tests/frameworks.sh."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HERE = shlex.quote(str(Path(__file__).resolve().parent))
PYTHON = shlex.quote(sys.executable)
ALLRING = f"{PYTHON} -m allring"
TORCHRUN = f"{PYTHON} -m torch.distributed.run --nproc-per-node 2"
SGLANG_LIBRARY = "SGLANG_NCCL_SO_PATH=$VLLM_NCCL_SO_PATH"
NOTICE = "takes the place of Gloo"

# The number of ranks, and a command line that prints losses or tokens. `allring run` replaces RUN.
RECIPES = {
    "trainer": (2, f"RUN {PYTHON} {HERE}/hf_trainer.py"),
    "generate": (3, f"RUN {PYTHON} {HERE}/hf_generate.py"),
    "accelerate": (2, f"{TORCHRUN} {HERE}/hf_accelerate.py"),
    "lightning": (2, f"{PYTHON} {HERE}/lightning_ddp.py"),
    "zero2": (2, f"RUN {PYTHON} {HERE}/deepspeed_zero.py 2"),
    "zero3": (2, f"RUN {PYTHON} {HERE}/deepspeed_zero.py 3"),
    "ray": (2, f"{PYTHON} {HERE}/ray_train.py"),
    "vllm": (2, f"RUN {PYTHON} {HERE}/vllm_groups.py"),
    "torchft": (4, f"RUN {PYTHON} {HERE}/torchft_replicas.py"),
}
# These check their own results, since NVIDIA's library cannot run them.
BINDINGS = {
    "vllm-nccl": f"{PYTHON} {HERE}/nccl_bindings.py vllm",
    "sglang-nccl": f"{SGLANG_LIBRARY} {PYTHON} {HERE}/nccl_bindings.py sglang",
}

Calls = dict[int, Counter[str]]


def run(line: str) -> tuple[str, Calls]:
    """Returns the output, and how often each rank made each call on allring."""
    with tempfile.TemporaryDirectory() as folder:
        # Without this file Ray asks the clouds' metadata servers where it is, telemetry or not.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        trace = Path(folder, "trace.json")
        ended = subprocess.run(
            ["timeout", "--kill-after=10", "1200", "bash", "-ec", line],
            cwd=folder,
            env=os.environ | {"HOME": folder, "RAY_TMPDIR": folder, "ALLRING_TRACE": str(trace)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert ended.returncode == 0, ended.stdout
        calls: Calls = {}
        for event in json.loads(trace.read_text())["traceEvents"] if trace.exists() else []:
            if event["ph"] == "B":
                calls.setdefault(event["pid"], Counter())[event["name"]] += 1
    return ended.stdout, calls


def run_on_allring(line: str, ranks: int) -> tuple[str, dict[str, int]]:
    # With this variable, making a real Gloo group is an error. torchft constructs one itself.
    output, calls = run(
        line if "torchft_" in line else f"export GLOO_DEVICE_TRANSPORT=none; {line}"
    )
    # A rank that has both libnccl and the Python package is in the trace twice.
    reducing = [own for own in calls.values() if own["all-reduce"] + own["reduce-scatter"] >= 4]
    assert output.count(NOTICE) == 1 and len(reducing) == ranks, (output, calls)
    return output, dict(reducing[0])


def numbers(output: str) -> list[float]:
    found = re.search(r"(?:losses|tokens): (\[.*\])", output)
    assert found, output
    return json.loads(found[1])


def check_recipe(name: str) -> None:
    ranks, line = RECIPES[name]
    if line.startswith("RUN"):
        launch = f"{ALLRING} run -n {ranks}"
        replaced, line = f"{launch} --gloo --{line[3:]}", f"{launch} --{line[3:]}"
    else:
        replaced = f'eval "$({ALLRING} env --gloo)"; {line}'
    output, calls = run_on_allring(replaced, ranks)
    on_gloo, no_calls = run(line)
    assert NOTICE not in on_gloo and not no_calls
    got, expected = numbers(output), numbers(on_gloo)
    if name == "generate":
        assert got == expected, (got, expected)
    else:
        assert got[-1] < got[0], got
        for ours, theirs in zip(got, expected, strict=True):
            assert abs(ours - theirs) <= 1e-4 * theirs, (got, expected)
    print(f"{name}: ok. As on Gloo: {got}. One rank's calls: {calls}", flush=True)


def check_bindings(name: str) -> None:
    line = f"{ALLRING} run --gloo --nccl -n 2 -- sh -c {shlex.quote(BINDINGS[name])}"
    print(f"{name}: ok. One rank's calls: {run_on_allring(line, 2)[1]}", flush=True)


def check_recovery(name: str) -> None:
    """The program compares the weights with those of a run with no fault."""
    calls = run(f"export GLOO_DEVICE_TRANSPORT=none; {PYTHON} {HERE}/torchft_recovery.py")[1]
    assert sum(own["all-reduce"] for own in calls.values()) >= 40, calls
    print(f"{name}: ok. The same bits with a replica killed and replaced", flush=True)


CHECKS = dict.fromkeys(RECIPES, check_recipe) | dict.fromkeys(BINDINGS, check_bindings)
CHECKS["torchft-recovery"] = check_recovery
for name in sys.argv[1:] or CHECKS:
    CHECKS[name](name)
