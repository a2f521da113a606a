"""Running the code blocks of a page of the manual, in order, in the working folder."""

import contextlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from hotloop import cli

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = [page for page in PAGES if page.stem.startswith("tutorial")]
FENCE = re.compile(r'^```(\w*)(?: title="(.*)")?\n((?s:.*?))^```$', re.M)


class Block(NamedTuple):
    language: str
    file: str  # which the reader is told to write it into, if any
    code: str


def blocks_of(page):
    return [Block(*found) for found in FENCE.findall(page.read_text("utf-8"))]


def run_page(page, *, short):
    """Gives, for each block of expected output, what the block before it printed."""
    variables, printed, outputs = {"__name__": "__main__"}, "", []
    with patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
        for block in blocks_of(page):
            if block.language == "text":
                outputs.append(printed)
                continue
            with contextlib.redirect_stdout(io.StringIO()) as text:
                run_block(block, page, variables, short)
            printed = text.getvalue()
    return outputs


def run_block(block, page, variables, short):
    if block.file:
        with Path(block.file).open("a", encoding="utf-8") as file:
            file.write(block.code + "\n")
    elif block.language == "python":
        trains_in_full = page in TUTORIALS or page.stem == "README"
        exec(compile(shortened(block.code) if short and trains_in_full else block.code, page, "exec"), variables)
    elif block.language == "console":
        for line in block.code.replace("\\\n", " ").splitlines():
            run_command(shlex.split(line), short)
    elif block.language == "toml":
        Path("config.toml").write_text(block.code, "utf-8")
        command = ["sweep", "--seeds", "0"] if "[vary]" in block.code else ["train"]
        run_command(["hotloop", *command, "--config", "config.toml"], short)


def shortened(source):
    source = re.sub(r"\b\d+(_000)+\b", lambda count: str(int(count[0]) // 25), source)
    return re.sub(r"evaluate\(episodes=\d+", "evaluate(episodes=2", source)


def run_command(words, short):
    if short and "sweep" in words:  # each run takes a process
        words = shlex.split(shlex.join(words).replace("--seeds 0 1 2", "--seeds 0"))
    program, *arguments = [*words, *(flags_that_shorten(words) if short else [])]
    if program == "hotloop":
        assert cli.main(arguments) == 0, shlex.join(words)
    elif program == "python":
        with patch.object(sys, "argv", arguments):
            runpy.run_path(arguments[0], run_name="__main__")
    else:
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        subprocess.run([program, *arguments], env=os.environ | {"PATH": path}, check=True)


def flags_that_shorten(words):
    """A later flag replaces an earlier one. Each run keeps enough steps to end an episode, for the plots."""
    line = shlex.join(words)
    if words[0] == "python":
        return ["--updates", "4", "--steps", "4", "--episodes", "1"]
    if not re.search("hotloop (train|sweep|eval)", line) or "--resume" in words:
        return []
    flags = ["--episodes", "2" if "Ferry" in line or "td3:" in line else "1"]
    if "--dataset" in words:
        flags += ["--pretrain-updates", "4"]
    if not re.search("hotloop eval|train bc|--steps 0", line):
        flags += ["--steps", "16" if "ALE/" in line else "832" if re.search("ppo|--config", line) else "208"]
    return flags


def without_figures(text):
    return re.sub(r"-+", "-", re.sub(r"[-+]?\d[\d,.e+-]*", "0", " ".join(text.split())))
