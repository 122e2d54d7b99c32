#!/usr/bin/env python3
"""Puts load on a `mir serve` on this machine, and writes a line of JSON with the figures.

It needs only Python's standard library. The key, if there is one, is read from MIR_API_KEY.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

HOST = "127.0.0.1"
# A comment that keeps a stream alive does not end so.
EVENT_END = b"}\n\n"
# Prompts take their ids from here, which even a tiny model has.
TOKEN_IDS = range(10, 250)
MEMORY_METRICS = {"host": "process_resident_memory_bytes", "device": "mir_device_memory_bytes"}

Json = dict[str, Any]

# Random weights seldom end a string, so each has a limit. No answer reaches the end of the list.
PERSON: Json = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "reader"]},
    "phone": {"type": "string", "pattern": "^[0-9]{3}-[0-9]{4}$"},
    "is_active": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    "biography": {"type": "string", "maxLength": 300},
}
SCHEMA: Json = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "type": "object",
        "properties": PERSON,
        "required": list(PERSON),
        "additionalProperties": False,
    },
}


class LoadError(Exception):
    pass


@dataclass
class Server:
    port: int

    @asynccontextmanager
    async def open(
        self, path: str, body: Json | None = None
    ) -> AsyncIterator[asyncio.StreamReader]:
        """Sends a request on a connection of its own, which is closed on leaving."""
        content = json.dumps(body) if body else ""
        reader, writer = await asyncio.open_connection(HOST, self.port)
        head = [
            f"{'POST' if body else 'GET'} {path} HTTP/1.1",
            f"Host: {HOST}",
            f"Authorization: Bearer {os.environ.get('MIR_API_KEY', 'none')}",
            f"Content-Length: {len(content)}",
            "Connection: close",
        ]
        writer.write("\r\n".join([*head, "", content]).encode())
        try:
            yield reader
        finally:
            writer.close()

    async def fetch(self, path: str, body: Json | None = None) -> bytes:
        async with self.open(path, body) as reader:
            await read_head(reader)
            return await reader.read()

    async def metrics(self) -> dict[str, float]:
        lines = (await self.fetch("/metrics")).decode().splitlines()
        pairs = (line.split() for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}


async def read_head(reader: asyncio.StreamReader) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    if head.split()[1] != b"200":
        raise LoadError(f"{head.splitlines()[0].decode()}: {(await reader.read()).decode()}")


def check_usage(response: bytes, body: Json) -> None:
    """Every answer runs to its limit, since stop tokens are ignored."""
    tokens = body["max_tokens"] * body.get("n", 1)
    if b'"completion_tokens":%d,' % tokens not in response:
        raise LoadError(f"a response lacks its {tokens} tokens: {response[-400:]!r}")


def request(max_tokens: int, stream: bool, **fields: Any) -> Json:
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    return {"max_tokens": max_tokens, "ignore_eos": True, **streaming, **fields}


@dataclass
class Arrivals:
    """When each token of a stream arrived. The server sends one event for each."""

    started: float = field(default_factory=time.perf_counter)
    tokens: list[float] = field(default_factory=list)


async def time_stream(server: Server, body: Json) -> Arrivals:
    arrivals, response = Arrivals(), bytearray()
    async with server.open("/v1/completions", body) as reader:
        await read_head(reader)
        while data := await reader.read(1 << 16):
            start = max(len(response) - len(EVENT_END) + 1, 0)
            response += data
            arrivals.tokens += [time.perf_counter()] * response.count(EVENT_END, start)
    check_usage(bytes(response), body)
    del arrivals.tokens[body["max_tokens"] :]
    return arrivals


async def time_streams(server: Server, args: argparse.Namespace) -> Json:
    """`tokens_per_second` covers the time in which all clients decode, as `mir bench` does."""
    prompts = [random.choices(TOKEN_IDS, k=args.prompt) for _ in range(args.clients)]
    bodies = [request(args.generate, True, prompt=prompt, temperature=0) for prompt in prompts]
    for body in bodies[: args.constrained]:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    streams = await asyncio.gather(*(time_stream(server, body) for body in bodies))
    start = max(stream.tokens[0] for stream in streams)
    end = min(stream.tokens[-1] for stream in streams)
    if end <= start:
        raise LoadError("the clients never decoded all at once: raise --generate or --max-batch")
    # Each stream is timed between two of its own tokens, so no step counts in part.
    spans = [[at for at in stream.tokens if start <= at <= end] for stream in streams]
    rates = [(len(span) - 1) / (span[-1] - span[0]) for span in spans if span[:1] != span[-1:]]
    whole = max(stream.tokens[-1] for stream in streams) - streams[0].started
    return {
        "clients": args.clients,
        "constrained": min(args.constrained, args.clients),
        "tokens_per_second": round(sum(rates), 1),
        "steady_seconds": round(end - start, 3),
        "tokens_per_second_with_prefill": round(args.clients * args.generate / whole, 1),
        "last_first_token_seconds": round(start - streams[0].started, 3),
    }


async def throughput(server: Server, args: argparse.Namespace) -> None:
    runs = [await time_streams(server, args) for _ in range(1 + args.runs)][1:]
    print(json.dumps(sorted(runs, key=lambda run: run["tokens_per_second"])[len(runs) // 2]))


def mixed_request(rng: random.Random, max_tokens: int) -> tuple[str, Json]:
    """Chat or text, whole or streamed, greedy or sampled, and often with a shared start."""
    body = request(max_tokens, rng.random() < 0.5, temperature=rng.choice([0, 0.8]))
    body |= rng.choice([{}, {}, {}, {"n": 2}, {"frequency_penalty": 0.5}, {"top_p": 0.9}])
    has_scores = rng.random() < 0.1
    if rng.random() < 0.5:
        text = " ".join(map(str, rng.choices(TOKEN_IDS, k=rng.randint(1, 6))))
        scores = {"logprobs": True, "top_logprobs": 5} if has_scores else {}
        body |= scores | {"messages": [{"role": "user", "content": text}]}
        return "/v1/chat/completions", body
    shared = list(TOKEN_IDS[: rng.choice([0, 32])])
    body |= {"prompt": shared + rng.choices(TOKEN_IDS, k=rng.randint(1, 32))}
    return "/v1/completions", body | ({"logprobs": 5} if has_scores else {})


async def run_mixed(server: Server, number: int) -> None:
    """Every tenth request asks for a long answer, and leaves before its end."""
    rng = random.Random(number)
    if number % 10:
        path, body = mixed_request(rng, rng.randint(1, 16))
        check_usage(await server.fetch(path, body), body)
        return
    path, body = mixed_request(rng, 1000)
    async with server.open(path, body) as reader:
        if "stream" not in body:
            await asyncio.sleep(rng.uniform(0, 0.2))
            return
        await read_head(reader)
        for _ in range(rng.randint(0, 8)):
            await reader.readuntil(EVENT_END)


async def run_round(server: Server, numbers: Iterable[int], clients: int) -> dict[str, float]:
    """Gives the metrics once every page is free again."""
    remaining = iter(numbers)

    async def client() -> None:
        for number in remaining:
            await run_mixed(server, number)

    await asyncio.gather(*(client() for _ in range(clients)))
    for _ in range(100):
        await asyncio.sleep(0.05)
        metrics = await server.metrics()
        held = metrics["mir_kv_pages"] - metrics["mir_kv_free_pages"]
        if held == metrics["mir_running"] == metrics["mir_waiting"] == 0:
            return metrics
    raise LoadError(f"with no client left, {held:.0f} pages are still held: {metrics}")


async def soak(server: Server, args: argparse.Namespace) -> None:
    """Memory is compared from the end of the first round, which warms the server up."""
    before, started = await server.metrics(), time.perf_counter()
    shares = [range(args.requests * n // 5, args.requests * (n + 1) // 5) for n in range(5)]
    rounds = [await run_round(server, share, args.clients) for share in shares]
    report: Json = {"requests": args.requests, "seconds": round(time.perf_counter() - started, 1)}
    for name in ["generated_tokens", "cancelled", "preemptions"]:
        report[name] = int(rounds[-1][f"mir_{name}_total"] - before[f"mir_{name}_total"])
    for name in ["kv_pages", "kv_free_pages", "kv_cached_pages"]:
        report[name] = int(rounds[-1][f"mir_{name}"])
    memory = {
        f"{place}_mib": [round(metrics[name] / 2**20, 1) for metrics in rounds]
        for place, name in MEMORY_METRICS.items()
        if name in before
    }
    print(json.dumps(report | memory))
    for name, sizes in memory.items():
        if sizes[-1] - sizes[0] > args.max_growth:
            raise LoadError(f"{name} grew from {sizes[0]} to {sizes[-1]}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--clients", type=int, default=128)
    modes = parser.add_subparsers(required=True)
    mode = modes.add_parser("throughput", help="time clients that all stream at once")
    mode.add_argument("--prompt", type=int, default=128, help="tokens of each prompt")
    mode.add_argument("--generate", type=int, default=256, help="tokens of each answer")
    mode.add_argument("--runs", type=int, default=3, help="timed runs, after one to warm up")
    mode.add_argument("--constrained", type=int, default=0, help="clients with a JSON schema")
    mode.set_defaults(run=throughput)
    mode = modes.add_parser("soak", help="send mixed requests, drop a tenth, and look for leaks")
    mode.add_argument("--requests", type=int, default=5000)
    mode.add_argument("--max-growth", type=float, default=16, help="of memory, in MiB")
    mode.set_defaults(run=soak)
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_args()
    try:
        asyncio.run(arguments.run(Server(arguments.port), arguments))
    except (LoadError, OSError, EOFError) as error:
        sys.exit(f"error: {error}")
