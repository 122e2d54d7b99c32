"""Two replicas behind the configuration of docs/serving.md."""

import os
import socket
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import TestCase

from replica import HELLO, ROOT, Replica, client, generate


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def configuration(ports: list[int]) -> str:
    """The documented one, with these ports for 8000 and up, and all its files in its prefix."""
    text = (ROOT / "docs/serving.md").read_text().split("```nginx\n")[1].split("```")[0]
    for documented, port in enumerate(ports, 8000):
        text = text.replace(f"127.0.0.1:{documented}", f"127.0.0.1:{port}")
    kinds = ["client_body", "proxy", "fastcgi", "scgi", "uwsgi"]
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    user = "user root;" if os.getuid() == 0 else ""
    return f"daemon off; pid pid; {user}" + text.replace("http {", "http { access_log off;" + paths)


class NginxTest(TestCase):
    def start_nginx(self, replicas: list[Replica]) -> int:
        prefix, port = Path(self.enterContext(TemporaryDirectory())), free_port()
        config = prefix / "nginx.conf"
        config.write_text(configuration([port, *(replica.port for replica in replicas)]))
        command = ["nginx", "-e", "errors", "-p", str(prefix)]
        nginx = self.enterContext(subprocess.Popen([*command, "-c", str(config)]))
        self.addCleanup(nginx.terminate)
        while not (prefix / "pid").exists():
            self.assertIsNone(nginx.poll())
            time.sleep(0.01)
        return port

    def check_answers_after(self, stop: str) -> None:
        replicas = [Replica(self), Replica(self)]
        create = client(self, self.start_nginx(replicas)).chat.completions.create
        request, expected = {"model": "tiny", "messages": HELLO, "max_tokens": 24}, generate()

        # The prompt is computed in full once on each replica.
        usages = [create(**request).usage for _ in range(6)]
        self.assertEqual(
            [usage.prompt_tokens_details.cached_tokens for usage in usages].count(0), 2
        )

        getattr(replicas[0].process, stop)()
        replicas[0].process.wait(60)
        for _ in range(3):
            self.assertEqual(create(**request).choices[0].message.content, expected)
            chunks = create(**request, stream=True)
            self.assertEqual("".join(chunk.choices[0].delta.content for chunk in chunks), expected)

    def test_answers_go_on_when_a_replica_is_stopped(self) -> None:
        self.check_answers_after("terminate")

    def test_answers_go_on_when_a_replica_is_killed(self) -> None:
        self.check_answers_after("kill")
