"""A server on loopback that answers from a script, in the dialects of OpenAI and Anthropic."""

import json
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

HANG_UP = object()


class Reply(NamedTuple):
    """`parts` are bytes to send, events to wait for, or HANG_UP."""

    parts: list
    kind: str = "application/json"
    status: int = 200
    headers: dict | None = None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.path, self.headers, body))
        reply, self.close_connection = self.server.script.popleft(), True
        if reply is HANG_UP:
            return
        self.send_response(reply.status)
        headers = {"content-type": reply.kind, "connection": "close", **(reply.headers or {})}
        for name, value in (headers | {"transfer-encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            for part in [*reply.parts, b""]:
                if isinstance(part, bytes):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
                elif part is HANG_UP or not part.wait(20):
                    return

    do_GET = do_POST = answer

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests = deque(), []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def will(self, *replies):
        self.script.extend(replies)

    def stop(self):
        self.shutdown()
        self.server_close()


def as_json(value, **options):
    return Reply([json.dumps(value, indent=2).encode()], **options)


def refusal(status, message="slow down"):
    error = {"type": "error", "error": {"type": "api_error", "message": message}}
    return as_json(error, status=status, headers={"retry-after-ms": "1"})


def event(data, name=None):
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data)}\n\n".encode()


class OpenAI:
    path = "/v1/chat/completions"
    usage = ("completion_tokens", 3)

    def client(self, url, *, is_async=False, **options):
        import openai

        return (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=f"{url}/v1", **options)

    def create(self, client, messages, **options):
        return client.chat.completions.create(model="m-1", messages=messages, **options)

    def text(self, reply):
        return reply.choices[0].message.content

    def token(self, chunk):
        return chunk.choices[0].delta.content if chunk.choices else ""

    def whole(self, text, **options):
        choice = {"index": 0, "message": {"role": "assistant", "content": text}}
        reply = {"id": "c1", "model": "m-1", "choices": [choice], "usage": dict([self.usage])}
        return as_json(reply, **options)

    def stream(self, *tokens):
        head = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m-1"}
        parts = [
            event(head | {"choices": [{"index": 0, "delta": {"content": token}}]})
            if isinstance(token, str)
            else token
            for token in tokens
        ]
        end = [event(head | {"choices": [], "usage": dict([self.usage])}), b"data: [DONE]\n\n"]
        return Reply([b": hello\n\n", *parts, *end], "text/event-stream")


class Anthropic:
    path = "/v1/messages"
    usage = ("output_tokens", 3)

    def client(self, url, *, is_async=False, **options):
        import anthropic

        cls = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        return cls(base_url=url, **options)

    def create(self, client, messages, **options):
        return client.messages.create(model="m-1", max_tokens=9, messages=messages, **options)

    def text(self, reply):
        return reply.content[0].text

    def token(self, chunk):
        return chunk.delta.text if chunk.type == "content_block_delta" else ""

    def _message(self, content, usage):
        head = {"id": "c1", "type": "message", "role": "assistant", "model": "m-1"}
        return head | {"content": content, "usage": usage}

    def whole(self, text, **options):
        message = self._message([{"type": "text", "text": text}], dict([self.usage]))
        return as_json(message, **options)

    def stream(self, *tokens):
        def said(kind, **fields):
            return event({"type": kind, **fields}, kind)

        start = [
            said("message_start", message=self._message([], {"input_tokens": 5})),
            said("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        ]
        parts = [
            said("content_block_delta", index=0, delta={"type": "text_delta", "text": token})
            if isinstance(token, str)
            else token
            for token in tokens
        ]
        end = [
            said("content_block_stop", index=0),
            said("message_delta", delta={"stop_reason": "end_turn"}, usage=dict([self.usage])),
            said("message_stop"),
        ]
        return Reply([*start, *parts, *end], "text/event-stream")
