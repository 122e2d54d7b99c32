"""The real clients go through a call, its result and an answer, whole and streamed."""

import asyncio
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal
from unittest import TestCase

import agents
import anthropic
import openai
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from replica import Replica, client
from scripted import ANSWER, ARGUMENTS, CALLS, THOUGHT, write_model

QUESTION = {"role": "user", "content": "What is the weather in Oslo for 2 days?"}
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
FUNCTION = {"name": "weather", "description": "Gives a forecast", "parameters": SCHEMA}


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]
    is_sure: bool


def validated(response: Any) -> Any:
    """The clients build their types unchecked."""
    type(response).model_validate(response.to_dict(warnings=False))
    return response


class AgentTest(TestCase):
    def serve(self, syntax: str) -> int:
        folder = Path(self.enterContext(TemporaryDirectory()))
        return Replica(self, "--api-key", "sesame", model=write_model(folder, syntax)).port

    def test_each_syntax_with_each_client(self) -> None:
        for syntax, call in CALLS.items():
            port, thought = self.serve(syntax), THOUGHT if THOUGHT in call else ""
            for check in [self.check_chat, self.check_responses, self.check_messages]:
                for is_streamed in [False, True]:
                    with self.subTest(syntax=syntax, api=check.__name__, is_streamed=is_streamed):
                        check(port, thought, is_streamed)
            with self.subTest(syntax=syntax, api="agents"):
                asyncio.run(self.check_agents(port))

    def check_chat(self, port: int, thought: str, is_streamed: bool) -> None:
        chat = client(self, port, "sesame").chat.completions

        def ask(*messages: Any) -> Any:
            tools = [{"type": "function", "function": FUNCTION}]
            request: Any = {"model": "tiny", "messages": [QUESTION, *messages], "tools": tools}
            if not is_streamed:
                return validated(chat.create(**request)).choices[0]
            chunks = list(chat.create(**request, stream=True))
            self.assertTrue(all(validated(chunk).to_dict()["usage"] is None for chunk in chunks))
            with chat.stream(**request) as stream:
                return stream.get_final_completion().choices[0]

        first = ask()
        [call] = first.message.tool_calls
        self.assertEqual((first.finish_reason, call.function.name), ("tool_calls", "weather"))
        self.assertEqual(json.loads(call.function.arguments), ARGUMENTS)
        self.assertEqual(getattr(first.message, "reasoning_content", ""), thought)
        self.assertFalse(first.message.content)
        last = ask(first.message, {"role": "tool", "tool_call_id": call.id, "content": "sun"})
        self.assertEqual((last.finish_reason, last.message.content), ("stop", ANSWER))

    def check_responses(self, port: int, thought: str, is_streamed: bool) -> None:
        responses = client(self, port, "sesame").responses

        def ask(*items: Any) -> Any:
            tools = [{"type": "function", "strict": False, **FUNCTION}]
            request: Any = {"model": "tiny", "input": [QUESTION, *items], "tools": tools}
            if not is_streamed:
                return validated(responses.create(**request))
            events = list(responses.create(**request, stream=True))
            for number, event in enumerate(events):
                TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
                self.assertEqual(event.sequence_number, number)
            done = [event.item for event in events if event.type == "response.output_item.done"]
            self.assertEqual(done, events[-1].response.output)
            with responses.stream(**request) as stream:
                return stream.get_final_response()

        first = ask()
        *reasoning, call = first.output
        self.assertEqual("".join(item.content[0].text for item in reasoning), thought)
        self.assertEqual(first.usage.output_tokens_details.reasoning_tokens > 0, bool(thought))
        self.assertEqual((call.name, json.loads(call.arguments)), ("weather", ARGUMENTS))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
        self.assertEqual(ask(*first.output, result).output_text, ANSWER)

    def check_messages(self, port: int, thought: str, is_streamed: bool) -> None:
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{port}"
        api = anthropic.Anthropic(base_url=url, api_key="sesame", http_client=direct)
        messages = self.enterContext(api).messages
        tools = [{"name": "weather", "input_schema": SCHEMA}]

        def ask(*turns: Any) -> Any:
            request: Any = {"model": "tiny", "messages": [QUESTION, *turns], "tools": tools}
            if is_streamed:
                with messages.stream(**request, max_tokens=9999) as stream:
                    message = stream.get_final_message()
            else:
                message = validated(messages.create(**request, max_tokens=9999))
            prompt = message.usage.input_tokens + message.usage.cache_read_input_tokens
            self.assertEqual(messages.count_tokens(**request).input_tokens, prompt)
            return message

        first = ask()
        *thinking, call = first.content
        self.assertEqual("".join(block.thinking for block in thinking), thought)
        self.assertEqual((first.stop_reason, call.name), ("tool_use", "weather"))
        self.assertEqual(call.input, ARGUMENTS)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
        last = ask(
            {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}
        )
        self.assertEqual((last.stop_reason, last.content[0].text), ("end_turn", ANSWER))

    async def check_agents(self, port: int) -> None:
        """Its tools are strict, so the recited calls also have to meet their grammar."""
        calls = []

        @agents.function_tool
        def weather(city: str, days: int) -> str:
            """Gives a forecast."""
            calls.append({"city": city, "days": days})
            return "sun"

        agents.set_tracing_disabled(True)
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{port}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="sesame", http_client=direct) as api:
            for model in [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel]:
                agent = agents.Agent("forecaster", model=model("tiny", api), tools=[weather])
                whole = await agents.Runner.run(agent, QUESTION["content"])
                streamed = agents.Runner.run_streamed(agent, QUESTION["content"])
                async for _ in streamed.stream_events():
                    pass
                self.assertEqual([whole.final_output, streamed.final_output], [ANSWER] * 2)
        self.assertEqual(calls, [ARGUMENTS] * 4)

    def test_parse_gives_a_typed_answer_from_any_weights(self) -> None:
        api = client(self, self.serve("llama-3"), "sesame")
        request: Any = {"model": "tiny", "temperature": 1, "seed": 1}
        chat = api.chat.completions.parse(messages=[QUESTION], response_format=Verdict, **request)
        self.assertIsInstance(chat.choices[0].message.parsed, Verdict)
        response = api.responses.parse(model="tiny", input="Well?", text_format=Verdict)
        self.assertIsInstance(response.output_parsed, Verdict)

    def test_granite_makes_a_real_call(self) -> None:
        model = Path("ibm-granite/granite-3.1-1b-a400m-instruct")
        create = client(self, Replica(self, model=model).port).chat.completions.create
        tools = [{"type": "function", "function": FUNCTION}]
        request: Any = {"model": "tiny", "tools": tools, "max_tokens": 64, "timeout": 600}
        message = create(messages=[QUESTION], **request).choices[0].message
        [call] = message.tool_calls
        self.assertEqual(call.function.name, "weather")
        self.assertEqual(json.loads(call.function.arguments), ARGUMENTS)
        result = {"role": "tool", "tool_call_id": call.id, "content": "Snow, and -17 degrees"}
        answer = create(messages=[QUESTION, message, result], **request).choices[0].message
        self.assertIn("17", answer.content)
