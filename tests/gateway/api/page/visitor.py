"""Drives the chat page as a user would, and records its requests and errors."""

import json
import re

from playwright.sync_api import expect

from tests.support.models.tiny_model import END_TOKEN
from tests.support.tiers.cluster import eventually

CHAT, TOKENIZE, FILES = "/v1/chat/completions", "/tokenize", "/v1/files"
MARKDOWN = "/page/markdown"

# A random model does not stop by itself, so these fields are added to the page's requests.
BRIEF = {"min_tokens": 12, "logit_bias": {END_TOKEN: 100}}
ENDLESS = {"ignore_eos": True}

# Passes on the next answer up to its first text, and holds back the rest. However fast the model
# is, the page is then in mid-answer until it aborts the request.
_STALL_NEXT_ANSWER = """() => {
  const realFetch = fetch;
  window.fetch = async (url, options) => {
    if (!url.endsWith("completions")) return realFetch(url, options);
    window.fetch = realFetch;
    window.stalledRequest = options.signal;
    let passed = "";
    const transform = (text, stream) => {
      for (const event of text.split(/(?<=\\n\\n)/)) {
        if (/"content":"[^"].*\\n\\n/.test(passed)) return;
        passed += event;
        stream.enqueue(event);
      }
    };
    const { body } = await realFetch(url, options);
    const stalled = new TransformStream({ transform });
    const ending = { preventClose: true, signal: options.signal };
    return new Response(
      body
        .pipeThrough(new TextDecoderStream())
        .pipeThrough(stalled, ending)
        .pipeThrough(new TextEncoderStream()),
    );
  };
}"""

# The next answer has only what the test passes to `feed`.
_FEED_NEXT_ANSWER = """() => {
  const realFetch = fetch;
  const start = (stream) => (window.feed = (chunk) => {
    stream.enqueue(new TextEncoder().encode(`data: ${JSON.stringify(chunk)}\\n\\n`));
    if (chunk.choices[0].finish_reason) stream.close();
  });
  const body = new ReadableStream({ start });
  window.fetch = (url, options) => {
    if (!url.endsWith("completions")) return realFetch(url, options);
    window.fetch = realFetch;
    return Promise.resolve(new Response(body));
  };
}"""

_DROP_OR_PASTE = """(target, [how, name, type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type }));
  const init = { bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data };
  target.dispatchEvent(how === "drop" ? new DragEvent(how, init) : new ClipboardEvent(how, init));
}"""


class Visitor:
    def __init__(self, page):
        self.page = page
        self.page_errors, self.console_errors = [], []
        self.chats, self._uploads = [], []
        self.added_fields = BRIEF
        self.box = page.get_by_role("textbox", name="Message")
        self.notice = page.get_by_role("alert")
        self.turns = page.get_by_role("article")
        self.cards = page.get_by_role("list", name="Attachments").get_by_role("listitem")
        page.on("pageerror", lambda error: self.page_errors.append(error))
        page.on("console", self._note_message)
        page.on("response", self._note_upload)
        page.route(f"**{CHAT}", self._pass_chat_on)

    def open(self, server, path=""):
        self.server = server
        self._log_starts = {tier.log: tier.log.stat().st_size for tier in server.tiers}
        self.page.goto(server.url + path)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def choose(self, name, data, label="image/png"):
        with self.page.expect_file_chooser() as chooser:
            self.button("Attach").click()
        chooser.value.set_files({"name": name, "mimeType": label, "buffer": data})

    def choose_from_disk(self, path):
        self.page.locator("#picker").set_input_files(path)

    def drop_or_paste(self, how, name, data, label):
        """`how` is "drop" or "paste"."""
        self.box.evaluate(_DROP_OR_PASTE, [how, name, label, list(data)])

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        """Returns the turn, once it has ended."""
        turn = self.turns.nth(self.turns.count())
        self.send(text)
        return self.ended(turn)

    def ended(self, turn):
        expect(turn).to_have_attribute("aria-busy", "false")
        expect(turn.locator("[aria-busy=true]")).to_have_count(0)
        return turn

    def ask_and_feed(self, text):
        """Returns the turn, and a function that streams a piece of its answer."""
        turn = self.turns.nth(self.turns.count())
        self.page.evaluate(_FEED_NEXT_ANSWER)
        self.send(text)

        def feed(piece, finish_reason=None):
            self.page.evaluate("chunk => feed(chunk)", delta(piece, finish_reason))
            expect(turn.locator(".answer")).to_have_attribute("aria-busy", "false")

        return turn, feed

    def copied(self, scope, name="Copy answer"):
        button = scope.get_by_role("button", name=name)
        button.dispatch_event("click")
        return self.page.evaluate("navigator.clipboard.readText()")

    def ask_until_mid_answer(self, text):
        turn = self.turns.nth(self.turns.count())
        self.added_fields = ENDLESS
        self.page.evaluate(_STALL_NEXT_ANSWER)
        self.send(text)
        expect(turn.locator(".answer[aria-busy]")).to_be_attached()
        self.added_fields = BRIEF
        return turn

    def aborted_the_request(self):
        return self.page.evaluate("stalledRequest.aborted")

    def cost(self):
        label = self.page.locator("#cost[aria-busy=false]")
        expect(label).to_contain_text("tokens")
        return leading_number(label)

    def hold_next(self, path):
        """Keeps the next request to `path` from the server. Returns a function to wait for it."""
        held = []
        self.page.route(f"**{path}", lambda route: held.append(route), times=1)
        return lambda: self.eventually(lambda: held)[0]

    def answer_next_with(self, *chunks):
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        self.page.route(f"**{CHAT}", lambda route: route.fulfill(body=events), times=1)

    def uploaded_ids(self):
        return [response.json()["id"] for response in self._uploads]

    def is_stored(self, file_id):
        message = {"role": "user", "content": [{"type": "file", "file": {"file_id": file_id}}]}
        return self.server.http.post(TOKENIZE, json={"messages": [message]}).status_code != 404

    def eventually(self, condition):
        def after_events():
            # Playwright runs routes and listeners only while it is being called.
            self.page.evaluate("0")
            return condition()

        return eventually(after_events)

    def assert_no_error_anywhere(self):
        self.eventually(self.server.holds_nothing)
        assert self.notice.text_content() == ""
        assert self.page_errors == self.console_errors == []
        for log, start in self._log_starts.items():
            logged = log.read_bytes()[start:].decode()
            assert not re.search("Traceback|ERROR", logged), logged

    def _note_message(self, message):
        if message.type == "error":
            self.console_errors.append(f"{message.text} at {message.location['url']}")

    def _note_upload(self, response):
        if response.url.endswith(FILES) and response.ok:
            self._uploads.append(response)

    def _pass_chat_on(self, route):
        body = route.request.post_data_json
        self.chats.append(body["messages"])
        route.continue_(post_data=json.dumps(body | self.added_fields))


def leading_number(locator):
    return int(locator.text_content().split()[0].replace(",", ""))


def delta(text, finish_reason=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]}
