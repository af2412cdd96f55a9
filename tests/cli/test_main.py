import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios

import pytest

import secagg as package
from secagg._cli import tools


def test_info(secagg, monkeypatch):
    monkeypatch.setenv("SECAGG_THREADS", "3")
    monkeypatch.setenv("SECAGG_KERNEL", "portable")
    facts = json.loads(secagg("info --json"))
    assert facts.items() >= {"version": package.__version__, "threads": 3}.items()
    assert "kernels: portable" in secagg("info")


@pytest.mark.parametrize("line", ["", "nonsense", "protect", "info --js", "inspect absent"])
def test_mistakes_are_one_line(secagg, line):
    assert secagg.fails(line) + "\n" == secagg.err


def test_a_file_name_cannot_steer_the_terminal(secagg):
    assert "a\\x1b[2J b" in secagg.fails("inspect 'a\x1b[2J\nb'")


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [(KeyError("x"), 1, "KeyError"), (KeyboardInterrupt, 130, "interr")],
)
def test_even_a_bug_shows_no_traceback(secagg, monkeypatch, error, status, text):
    def broken():
        raise error

    monkeypatch.setattr(tools, "thread_count", broken)
    assert secagg.run("info") == status
    (line,) = secagg.err.splitlines()
    assert text in line


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "secagg", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "aggregate" in done.stdout
    assert "secagg._cli" in loaded
    assert not loaded & {"torch", "pandas", "sklearn", "matplotlib", "tqdm", "ml_dtypes"}


def test_long_work_shows_progress_on_a_terminal_only():
    script = (
        "import time; from secagg._cli.terminal import progress\n"
        "with progress('working') as report: time.sleep(0.6); report(1, 2)"
    )
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run([sys.executable, "-c", script], stderr=terminal, check=True)
    os.close(terminal)
    assert b"working:  50%" in os.read(screen, 4096)
    os.close(screen)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""
