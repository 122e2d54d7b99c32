"""The start, and signals and load on random weights that need only a config.json."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import TestCase

from replica import MODEL, ROOT, Replica, client


class StartTest(TestCase):
    def test_a_template_that_does_not_parse_ends_it_before_it_listens(self) -> None:
        model = shutil.copytree(MODEL, Path(self.enterContext(TemporaryDirectory())) / "model")
        (model / "chat_template.jinja").write_text("{% for message in messages %}")
        with self.assertRaisesRegex(AssertionError, "ended with.*chat template"):
            Replica(self, model=model)


class ProcessTest(TestCase):
    def setUp(self) -> None:
        shape = Path(self.enterContext(TemporaryDirectory()))
        config = json.loads((MODEL / "config.json").read_text())
        (shape / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 65536}))
        flags = ["--random-weights", "--kv-budget", "16MiB", "--tokenizer"]
        self.replica = Replica(self, *flags, MODEL, model=shape)

    def stream(self, tokens: int) -> Iterator[Any]:
        return client(self, self.replica.port).completions.create(
            model="tiny",
            prompt="Hi",
            max_tokens=tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        )

    def load(self, line: str) -> Any:
        script = [sys.executable, str(ROOT / "bench/load.py"), "--port", str(self.replica.port)]
        return json.loads(subprocess.check_output([*script, *line.split()]))

    def test_sigterm_finishes_running_requests(self) -> None:
        chunks = self.stream(1000)
        self.replica.process.terminate()
        self.assertEqual(len(list(chunks)), 1001)
        self.assertEqual(self.replica.process.wait(60), 0)

    def test_a_second_signal_does_not_wait(self) -> None:
        chunks = self.stream(60_000)
        next(chunks)
        self.replica.process.terminate()
        self.replica.wait_for("finishing the running requests")
        self.replica.process.terminate()
        self.assertEqual(self.replica.process.wait(60), 1)

    def test_the_load_client_finds_every_page_free(self) -> None:
        report = self.load("--clients 8 soak --requests 200")
        self.assertEqual(report["kv_free_pages"], report["kv_pages"])
        self.assertGreater(report["cancelled"], 0)
