"""Starts `mir serve` on the CPU. MIR names the binary."""

import os
import shlex
import subprocess
from pathlib import Path
from unittest import TestCase

import openai

ROOT = Path(__file__).resolve().parents[4]
MIR = os.environ.get("MIR", ROOT / "target/debug/mir")
MODEL = ROOT / "fixtures/text/byte-level"
HELLO = [{"role": "user", "content": "Hello there"}]


def generate(flags: str = "", model: Path = MODEL) -> str:
    """What `mir generate` answers to HELLO."""
    command = [MIR, "generate", "--model", model, "--device", "cpu", "--max-tokens", "24"]
    command += [*shlex.split(flags), "Hello there"]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode()[:-1]


def client(test: TestCase, port: int, key: str = "none") -> openai.OpenAI:
    """It never retries, and takes no proxy from the environment."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{port}/v1"
    return test.enterContext(
        openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=direct)
    )


class Replica:
    """Serves the model `tiny` on a free port until the test ends."""

    def __init__(self, test: TestCase, *flags: str | Path, model: Path = MODEL) -> None:
        command = [MIR, "serve", model, "--name", "tiny", "--device", "cpu"]
        process = subprocess.Popen(
            [*command, "--port", "0", *flags], stderr=subprocess.PIPE, text=True
        )
        self.process = test.enterContext(process)
        test.addCleanup(process.kill)
        self.port = int(self.wait_for("listening on http://127.0.0.1:").split(":")[-1])

    def wait_for(self, start: str) -> str:
        """The next line of standard error that starts so."""
        seen = []
        for line in self.process.stderr or []:
            if line.startswith(start):
                return line
            seen.append(line)
        raise AssertionError(f"mir serve ended with {seen}")
