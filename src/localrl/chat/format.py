"""A model's chat template, as prompts, training targets and parsed replies.

Nothing here is written for one family: what a template can do is found by rendering small conversations with it.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from localrl import console
from localrl.chat.ollama_form import shown_messages, shown_tools
from localrl.chat.quoting import MARK, Quoting
from localrl.chat.tool_calls import PARSERS, Parser, assistant_message, string_tool
from localrl.errors import InputError
from localrl.records import Action, Message, Tool

_QUESTION: Message = {"role": "user", "content": "probe question"}
_TOOL = string_tool("probe_tool", "probe description", "key")
_CALL = Action("probe_tool", {"key": "probe value"})


class RenderError(InputError):
    """The template cannot express a conversation."""


class ChatFormat:
    """A tokenizer and its chat template: renders prompts and training targets, and parses replies."""

    def __init__(
        self,
        tokenizer: Any,
        thinking: bool = False,
        tools: bool = False,
        stops: Iterable[int] = (),
        ollama_form: bool = False,
    ) -> None:
        """With `tools`, a template that cannot render them is extended in the tokenizer, and so in exports.

        `stops` are further ids that end a reply, such as the one after Llama 3.1's tool calls. With `ollama_form`,
        every conversation is rendered as an Ollama build would be shown it.
        """
        name = tokenizer.name_or_path
        if not tokenizer.chat_template:
            raise InputError(f"{name} has no chat template. Use the model's instruction-tuned version.")
        self.tokenizer = tokenizer
        self.thinking, self.ollama_form = thinking, ollama_form
        self.renders_reasoning = "probe thought" in self.render(
            [_QUESTION, assistant_message("probe answer", reasoning="probe thought")], (), thinking=True
        )
        if thinking and not self.renders_reasoning:
            raise InputError(f"agent.thinking is on, but the chat template of {name} has no place for thinking.")
        self.renders_tools = self._renders_tools()
        self.added_tools = tools and not self.renders_tools
        if self.added_tools:
            preamble = Path(__file__).with_name("tools_preamble.jinja").read_text(encoding="utf-8")
            tokenizer.chat_template = preamble.rstrip() + tokenizer.get_chat_template()
            self.renders_tools = self._renders_tools()
            if not self.renders_tools:
                raise InputError(f"The chat template of {name} cannot render tools, even with localrl's addition.")
        self._quoting = Quoting(tokenizer)
        self.end_of_turn = self._find_end_of_turn()
        self.stop_ids = frozenset({*self.encode(self.end_of_turn), tokenizer.eos_token_id, *stops} - {None})
        self._opens_thinking = self.render([_QUESTION], (), thinking, prompt=True).rstrip().endswith("<think>")
        self.parser = self._find_parser() if self.renders_tools else None

    def mention_added_tools(self) -> None:
        """For where tools are sure to be used. A server only keeps them ready."""
        if self.added_tools:
            name = self.tokenizer.name_or_path
            console.say(f"The chat template of {name} has no tools, so localrl adds them in <tool_call> form.")

    def without_thinking(self) -> "ChatFormat":
        return ChatFormat(self.tokenizer, stops=self.stop_ids, ollama_form=self.ollama_form) if self.thinking else self

    def encode(self, text: str) -> list[int]:
        # The template writes its own BOS.
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """The whole conversation is rendered anew each turn, as a server would. Quoted control tokens stay text."""
        messages, tools = self._quoting.messages(messages), self._quoting.tools(tools)
        return self._encode_marked(self.render(messages, tools, self.thinking, prompt=True))

    def target(
        self, messages: Sequence[Message], reply: Message, tools: Sequence[Tool] = ()
    ) -> tuple[list[int], list[int]]:
        """The prompt for `reply`, and the ids that the model should answer it with, through the end of its turn."""
        *messages, reply = self._quoting.messages([*messages, reply])
        prompt, text = self._split(messages, reply, self._quoting.tools(tools))
        return self._encode_marked(prompt), self._encode_marked(text + self.end_of_turn)

    def thinks_in(self, reply: Message) -> bool:
        """Whether the prompt for this reply has thinking on."""
        return self.thinking or bool(self.renders_reasoning and reply.get("reasoning_content"))

    def parse(self, ids: Sequence[int], tools: Sequence[Tool] = ()) -> Message:
        body = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        text = self.decode(body)
        reasoning = ""
        if self.renders_reasoning and (self._opens_thinking or text.lstrip().startswith("<think>")):
            reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
            text = text.lstrip()
        content, calls = self.parser(text, tools) if tools and self.parser else (text, [])
        return assistant_message(content, calls, reasoning.strip())

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool, prompt: bool = False) -> str:
        if self.ollama_form:
            messages, tools = shown_messages(messages, tools), shown_tools(tools)
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=prompt,
                enable_thinking=thinking,
                tokenize=False,
            )
        except (TemplateError, TypeError) as error:
            raise RenderError(f"The model's chat template refuses the conversation: {error}") from None
        return str(text)

    def _encode_marked(self, text: str) -> list[int]:
        """Later pieces are encoded after a line break, as SentencePiece puts a space before the start of a text."""
        first, *pieces = text.split(MARK)
        lead = len(self.encode("\n")) if pieces else 0
        return self.encode(first) + [token for piece in pieces for token in self.encode(f"\n{piece}")[lead:]]

    def _split(self, messages: Sequence[Message], reply: Message, tools: Sequence[Tool]) -> tuple[str, str]:
        thinking = self.thinks_in(reply)
        prompt = self.render(messages, tools, thinking, prompt=True)
        whole = self.render([*messages, reply], tools, thinking)
        text, ended, _ = whole[len(prompt) :].rpartition(self.end_of_turn)
        if not whole.startswith(prompt) or not ended:
            raise RenderError("The model's chat template does not render this reply as a continuation of its prompt.")
        return prompt, text

    def _find_end_of_turn(self) -> str:
        whole = self.render([_QUESTION, assistant_message("probe answer")], (), self.thinking)
        added = self.tokenizer.added_tokens_decoder
        for token in self.encode(whole.rpartition("probe answer")[2]):
            if token in added:
                return str(added[token].content)
        raise InputError(f"The chat template of {self.tokenizer.name_or_path} ends a turn with no special token.")

    def _renders_tools(self) -> bool:
        messages = [_QUESTION, assistant_message("", [_CALL]), {"role": "tool", "content": "probe result"}]
        try:
            text = self.render(messages, [_TOOL], self.thinking)
        except RenderError:
            return False
        return all(part in text for part in ("probe description", "probe value", "probe result"))

    def _find_parser(self) -> Parser | None:
        try:
            _, text = self._split([_QUESTION], assistant_message("", [_CALL]), [_TOOL])
        except RenderError:
            return None
        return next((parser for parser in PARSERS if parser(text, [_TOOL])[1] == [_CALL]), None)
