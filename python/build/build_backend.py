"""Maturin, after a step that puts the `allring` command and the libraries in the package."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

BINARIES = {"allring", "libnccl.so", "libnccl_net_allring.so"}


Settings = Mapping[str, Any] | None


def add_binaries(settings: Settings) -> None:
    """They are built with the same profile and target as the extension."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    options = vars(parser.parse_known_args(maturin.get_maturin_pep517_args(settings))[0])
    # Without the extension, dependencies get other features and maturin compiles them again.
    command = ["cargo", "build", "--workspace", "--locked"]
    command += [f"--{name}={value}" for name, value in options.items() if value]
    command.append("--message-format=json-render-diagnostics")
    variables = os.environ | {"PYO3_PYTHON": sys.executable, "PYO3_BUILD_EXTENSION_MODULE": "1"}
    messages = subprocess.check_output(command, env=variables, text=True).splitlines()
    made = [Path(name) for line in messages for name in json.loads(line).get("filenames", [])]
    folder = Path("python/allring/bin")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in BINARIES:
        shutil.copy(next(path for path in made if path.name == name), folder)
    # The command would write this when it is first needed, but an installation may be read-only.
    (folder / "allring-gloo").mkdir()
    shutil.copy("crates/cli/src/replace/sitecustomize.py", folder / "allring-gloo")


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    add_binaries(config_settings)
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    add_binaries(config_settings)
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
