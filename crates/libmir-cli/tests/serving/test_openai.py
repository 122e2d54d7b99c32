"""OpenAI's own client gets the text of `mir generate`."""

import base64
import shlex
from unittest import TestCase

import openai
from replica import HELLO, ROOT, Replica, client, generate

SETTINGS: dict[str, dict[str, object]] = {
    "": {},
    "--temperature 0.9 --top-p 0.8 --seed 7": {"temperature": 0.9, "top_p": 0.8, "seed": 7},
    "--frequency-penalty 1.5": {"frequency_penalty": 1.5},
    "--stop 's!'": {"stop": ["s!"]},
}


class OpenAiTest(TestCase):
    def setUp(self) -> None:
        self.port = Replica(self, "--api-key", "sesame").port
        self.client = client(self, self.port, "sesame")

    def test_chats_whole_and_streamed(self) -> None:
        create = self.client.chat.completions.create
        for flags, settings in SETTINGS.items():
            expected = generate(flags)
            request = {"model": "tiny", "messages": HELLO, "max_tokens": 24, **settings}
            whole = create(**request)
            self.assertEqual(whole.choices[0].message.content, expected)
            *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
            self.assertEqual("".join(chunk.choices[0].delta.content for chunk in chunks), expected)
            self.assertEqual(last.usage.total_tokens, whole.usage.total_tokens)

    def test_completions_whole_and_streamed(self) -> None:
        create = self.client.completions.create
        for flags, settings in SETTINGS.items():
            expected = generate(f"--raw {flags}")
            request = {"model": "tiny", "prompt": "Hello there", "max_tokens": 24, **settings}
            self.assertEqual(create(**request).choices[0].text, expected)
            chunks = create(**request, stream=True)
            self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), expected)

    def test_a_gathered_stream_fits_the_clients_types_and_can_be_sent_back(self) -> None:
        chat = self.client.chat.completions
        request = {"model": "tiny", "max_tokens": 8, "n": 2, "logprobs": True, "top_logprobs": 2}
        with chat.stream(messages=HELLO, **request | {"max_tokens": 24, "stop": "!"}) as stream:
            choice = stream.get_final_completion().choices[1]
        self.assertEqual(choice.message.role, "assistant")
        self.assertEqual(choice.message.content, generate("--stop !"))
        self.assertEqual(len(choice.logprobs.content), 6)
        whole = chat.create(messages=[*HELLO, choice.message, *HELLO], **request)
        type(whole).model_validate(whole.to_dict())

    def test_models_and_errors(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], ["tiny"])
        with self.assertRaises(openai.AuthenticationError):
            client(self, self.port, "wrong").models.list()
        with self.assertRaises(openai.NotFoundError):
            self.client.models.retrieve("an/other")
        with self.assertRaises(openai.BadRequestError) as refusal:
            self.client.completions.create(model="tiny", prompt="Hi", suffix="end")
        self.assertEqual(refusal.exception.param, "suffix")


class LogTest(TestCase):
    def test_each_request_gets_a_line_without_its_text(self) -> None:
        replica = Replica(self)
        create = client(self, replica.port).chat.completions.create
        for _ in range(2):
            create(model="tiny", messages=HELLO, max_tokens=3, extra_body={"mood": "Hello"})
        with self.assertRaises(openai.BadRequestError):
            create(model="tiny", messages=HELLO, extra_body={"top_p": "Hello"})
        replica.process.terminate()
        log = "".join(replica.process.stderr or [])
        self.assertEqual(log.count('"mood" is not known'), 1)
        self.assertRegex(log, "completions status=200 prompt_tokens=21 .*generated_tokens=3 ")
        self.assertRegex(log, "status=400 .*cause=.`top_p`: is not valid")
        self.assertNotIn("Hello", log)


class ClientsTest(TestCase):
    def hits(self, *flags: str) -> list[bool]:
        """Whether each of a few clients finds its prompt cached."""
        port = Replica(self, "--api-key", "a\r\nb\n", "--api-key", "c", *flags).port
        usages = [
            client(self, port, key)
            .chat.completions.create(model="tiny", messages=HELLO, max_tokens=1, user=user)
            .usage
            for key, user in [("a", "me"), ("a", "me"), ("a", "you"), ("b", "me"), ("c", "me")]
        ]
        return [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages]

    def test_each_key_and_user_has_its_own_cache_unless_a_flag_widens_it(self) -> None:
        self.assertEqual(self.hits(), [False, True, False, False, False])
        self.assertEqual(self.hits("--cache-sharing", "key"), [False, True, True, False, False])
        self.assertEqual(self.hits("--cache-sharing", "all"), [False, True, True, True, True])


class ImageTest(TestCase):
    def test_an_image_in_a_data_url(self) -> None:
        model = ROOT / "fixtures/vision"
        url = (
            "data:image/png;base64," + base64.b64encode((model / "wide.png").read_bytes()).decode()
        )
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "Hello there"},
        ]
        answer = client(self, Replica(self, model=model).port).chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": parts}], max_tokens=24
        )
        expected = generate(shlex.join(["--image", str(model / "wide.png")]), model)
        self.assertEqual(answer.choices[0].message.content, expected)
