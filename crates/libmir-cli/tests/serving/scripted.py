"""Makes tiny models that recite: a call after a question, and an answer after the call's result."""

import json
import struct
from array import array
from pathlib import Path

from replica import MODEL, ROOT

THOUGHT, ANSWER = "I should look.", "It is sunny."
ARGUMENTS = {"city": "Oslo", "days": 2}

JSON = json.dumps(ARGUMENTS)
OBJECT = json.dumps({"name": "weather", "arguments": ARGUMENTS})
THINK = f"<think>{THOUGHT}</think>\n\n"
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"

# What each syntax's model says first. Each has a template in fixtures/text/calls.
CALLS = {
    "qwen-json": f"{THINK}<tool_call>\n{OBJECT}\n</tool_call>",
    "qwen-xml": f"{THINK}<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "glm": f"{THINK}<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    "llama-3": json.dumps({"name": "weather", "parameters": ARGUMENTS}),
    "mistral-list": f"[TOOL_CALLS][{OBJECT}]",
    "mistral": f"[THINK]{THOUGHT}[/THINK][TOOL_CALLS]weather[ARGS]{JSON}",
    "granite-3": f"<|tool_call|>[{OBJECT}]",
    "deepseek-v3.1": THINK + DEEPSEEK.format(f"weather{SEPARATOR}{JSON}"),
    "deepseek-v3": THINK + DEEPSEEK.format(f"function{SEPARATOR}weather\n```json\n{JSON}\n```"),
    "gemma-4": f"<|channel>thought\n{THOUGHT}<channel|>"
    '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    "harmony": f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
}

END, ASKED, TOLD = range(3)
CONTROLS = ["<|stop|>", "<|asked|>", "<|told|>"]
CUE = '{{- "<|told|>" if messages[-1].role == "tool" else "<|asked|>" -}}'
WIDTH = 96


def spell(data: bytes) -> str:
    """As a byte-level vocabulary does."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    return "".join(chr(byte if byte in visible else 256 + others.index(byte)) for byte in data)


def add_script(text: str, cue: int, words: list[bytes], follower: dict[int, int]) -> None:
    """Cuts the text into tokens that occur nowhere else, so that each decides the next."""
    last, rest = cue, text.encode()
    while rest:
        word = next(rest[:n] for n in range(5, 99) if rest[:n] not in words or n >= len(rest))
        if word not in words:
            words.append(word)
        follower[last] = words.index(word)
        last, rest = follower[last], rest[len(word) :]
    follower[last] = END


def write_weights(folder: Path, vocabulary: int, follower: dict[int, int]) -> None:
    """Its layer does nothing, and its head leads from each token to the one that follows it."""
    embedding, head = [array("f", bytes(4 * vocabulary * WIDTH)) for _ in range(2)]
    places = {token: place for place, token in enumerate(follower, 1)}
    for token in range(vocabulary):
        embedding[token * WIDTH + places.get(token, 0)] = 1
    for token, following in follower.items():
        head[following * WIDTH + places[token]] = 10
    table, square = [vocabulary, WIDTH], [WIDTH, WIDTH]
    tensors = {"model.embed_tokens": (table, embedding), "lm_head": (table, head)}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = ([WIDTH], array("f", [1] * WIDTH))
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = (square, array("f", [0] * WIDTH**2))
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        offsets = [len(data), len(data) + 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_model(folder: Path, syntax: str) -> Path:
    words = [control.encode() for control in CONTROLS] + [bytes([byte]) for byte in range(256)]
    follower: dict[int, int] = {}
    final = "<|channel|>final<|message|>" if syntax == "harmony" else ""
    add_script(CALLS[syntax], ASKED, words, follower)
    add_script(final + ANSWER, TOLD, words, follower)
    write_weights(folder, len(words), follower)

    tokenizer = json.loads((MODEL / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] = [added | {"id": n, "content": c} for n, c in enumerate(CONTROLS)]
    tokenizer["model"] |= {"vocab": {spell(word): n for n, word in enumerate(words)}, "merges": []}
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": len(words)}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 3}
    files = {
        "tokenizer.json": tokenizer | {"post_processor": None},
        "tokenizer_config.json": {"eos_token": CONTROLS[END]},
        "config.json": {"model_type": "llama", "max_position_embeddings": 4096, **sizes, **heads},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    template = (ROOT / f"fixtures/text/calls/{syntax}.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template + CUE)
    return folder
