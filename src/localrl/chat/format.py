"""A model's chat template, as prompts, training targets and parsed replies.

Nothing here is written for one family: what a template can do is found by rendering small conversations with it.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from localrl import console
from localrl.chat.history import with_call_ids
from localrl.chat.ollama_form import shown_messages, shown_tools
from localrl.chat.quoting import MARK, Quoting
from localrl.chat.response_templates import template_parsers
from localrl.chat.thought_tags import THOUGHT_TAGS
from localrl.chat.tool_calls import PARSERS, Parser, assistant_message, string_tool
from localrl.errors import InputError
from localrl.records import Action, Message, Tool

_SYSTEM: Message = {"role": "system", "content": "probe system"}
_QUESTION: Message = {"role": "user", "content": "probe question"}
_ANSWER = assistant_message("probe answer")
_RESULT: Message = {"role": "tool", "content": "probe result"}
_TOOL = string_tool("probe_tool", "probe description", "key")
_CALL = Action("probe_tool", {"key": "probe value"})
_CALLING = assistant_message("", [_CALL])
_CALLING_WITH_TEXT = assistant_message("probe answer", [_CALL])
_TOOLS_PREAMBLE, _SYSTEM_PREAMBLE = (
    Path(__file__).with_name(f"{name}_preamble.jinja").read_text(encoding="utf-8").rstrip()
    for name in ("tools", "system")
)
_SHORTEST_HEADER = "[/INST]"
_TAIL = 32
"""The characters at the end of a prompt that decide how a reply continues it."""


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
            raise InputError(
                f"{name} has no chat template. Use the model's instruction-tuned version, or set model.chat_template."
            )
        self.tokenizer = tokenizer
        self.thinking, self.ollama_form = thinking, ollama_form
        self._closes_thought, self._renders_system, self._misplaces_text = False, True, False
        template = tokenizer.get_chat_template()
        self.thought_tags = next((tags for tags in THOUGHT_TAGS if tags.closing in template), None)
        if thinking and not self.thought_tags:
            raise InputError(f"agent.thinking is on, but the chat template of {name} has no place for thinking.")
        self.end_of_turn = self._find_end_of_turn()
        self._ends = [self.end_of_turn]
        self.renders_tools = self._renders_tools()
        self.added_tools = tools and not self.renders_tools
        if self.added_tools:
            tokenizer.chat_template = _TOOLS_PREAMBLE + template
            self.renders_tools = self._renders_tools()
            if not self.renders_tools:
                raise InputError(f"The chat template of {name} cannot render tools, even in a system message.")
        self._renders_system = _SYSTEM["content"] in self._tried([_SYSTEM, _QUESTION], (), prompt=True)
        if self.renders_tools:
            self._mend_prompts_after_calls()
        self._quoting = Quoting(tokenizer)
        self._ends += self._find_end_of_call()
        ends = (token for end in self._ends for token in self._encode_after("\n", end))
        self.stop_ids = frozenset({*ends, tokenizer.eos_token_id, *stops} - {None})
        self._opens_thinking = self._opens_thought(thinking)
        self._lead = self._find_lead()
        self.parser = self._find_parser() if self.renders_tools else None

    @property
    def renders_reasoning(self) -> bool:
        return self.thought_tags is not None

    @property
    def always_thinks(self) -> bool:
        """Whether its prompts open a thought even with thinking off, as those of the R1 distils do."""
        return self._opens_thought(False)

    @property
    def control_ids(self) -> frozenset[int]:
        """The added tokens that the template writes, or would once it is given tools."""
        template = _TOOLS_PREAMBLE + self.tokenizer.get_chat_template()
        added = self.tokenizer.added_tokens_decoder.items()
        tags = {token for token, one in added if one.content.strip() and one.content in template}
        return frozenset({*tags, *self._encode_after("\n", self.end_of_turn)})

    @property
    def takes_several_calls(self) -> bool:
        return self._tried([_QUESTION, assistant_message("", [_CALL, _CALL])], [_TOOL]).count("probe value") > 1

    @property
    def keeps_text_with_calls(self) -> bool:
        return "probe answer" in self._tried([_QUESTION, _CALLING_WITH_TEXT], [_TOOL])

    def mention_added_tools(self) -> None:
        """For where tools are sure to be used. A server only keeps them ready."""
        if self.added_tools:
            name = self.tokenizer.name_or_path
            console.say(f"The chat template of {name} has no tools, so localrl adds them in <tool_call> form.")

    def without_thinking(self) -> "ChatFormat":
        """For short answers, such as a judge's. It closes a thought that the template always opens."""
        brief = copy(self)
        brief.thinking, brief._opens_thinking, brief._closes_thought = False, False, True
        return brief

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
        prompt, text, end = self._split(messages, reply, self._quoting.tools(tools))
        return self._encode_marked(prompt), self._encode_marked(text + end, prompt[-_TAIL:])

    def thinks_in(self, reply: Message) -> bool:
        """Whether the prompt for this reply has thinking on."""
        return self.thinking or bool(self.renders_reasoning and reply.get("reasoning_content"))

    def parse(self, ids: Sequence[int], tools: Sequence[Tool] = ()) -> Message:
        body = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        text = self.decode(body).removeprefix(self._lead)
        reasoning, text = self.thought_tags.split(text, self._opens_thinking) if self.thought_tags else ("", text)
        content, calls = self.parser(text, tools) if tools and self.parser else (text, [])
        return assistant_message(content, calls, reasoning)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool, prompt: bool = False) -> str:
        if not self._renders_system and any(message["role"] == "system" for message in messages):
            raise RenderError("The model's chat template has no place for a system message.")
        if self._misplaces_text:
            messages = [message | {"content": ""} if "tool_calls" in message else message for message in messages]
        if self.ollama_form:
            messages, tools = shown_messages(messages, tools), shown_tools(tools)
        if "tool_call_id" in self.tokenizer.get_chat_template():
            messages = with_call_ids(messages)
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
        if any(message["role"] == "system" for message in messages[1:]) and any(
            message["role"] == "system" and message["content"].strip() not in text for message in messages
        ):
            raise RenderError("The model's chat template has no place for a second system message.")
        tags = self.thought_tags
        return f"{text}{tags.after if prompt and self._closes_thought and tags and tags.is_open(text) else ''}"

    def _encode_marked(self, text: str, before: str = "") -> list[int]:
        first, *pieces = text.split(MARK)
        return self._encode_after(before, first) + [i for piece in pieces for i in self._encode_after("\n", piece)]

    def _encode_after(self, before: str, text: str) -> list[int]:
        """As the text is tokenized in its place, since SentencePiece puts a space before the start of a text."""
        lead, ids = self.encode(before) if before else [], self.encode(before + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text)

    def _split(self, messages: Sequence[Message], reply: Message, tools: Sequence[Tool]) -> tuple[str, str, str]:
        """The prompt, the reply's text, and the token that ends it."""
        thinking, tags, thought = self.thinks_in(reply), self.thought_tags, reply.get("reasoning_content", "")
        bare = {key: value for key, value in reply.items() if key != "reasoning_content"}
        prompt = self.render(messages, tools, thinking, prompt=True)
        whole = self.render([*messages, reply if tags else bare], tools, thinking)
        rest = whole[len(prompt) :] if whole.startswith(prompt) else self._as_history(prompt, messages, bare, tools)
        if not (end := next((end for end in self._ends if end in rest), None)):
            raise RenderError("The model's chat template does not render this reply as a continuation of its prompt.")
        text = rest.rpartition(end)[0]
        if tags and thought and prompt.rstrip().endswith(tags.closing):
            raise RenderError("The model's chat template turns thinking off here, but the reply has reasoning.")
        return prompt, tags.target(prompt, text, thought, thinking) if tags else text, end

    def _as_history(self, prompt: str, messages: Sequence[Message], reply: Message, tools: Sequence[Tool]) -> str:
        """A reply's text, where the template renders what precedes it differently once it has been given.

        Mistral's moves the system message, and R1's drops the tag that opened the thought.
        """
        stand_in = f"reply{MARK}"
        before = self.render([*messages, assistant_message(stand_in)], tools, self.thinking).partition(stand_in)[0]
        whole, header = self.render([*messages, reply], tools, self.thinking), before.rstrip()
        text = whole[len(header) :] if whole.startswith(header) else ""
        ends_at_header = prompt.endswith(header[-len(_SHORTEST_HEADER) :])
        return text if ends_at_header else text.removeprefix(before[len(header) :])

    def _after_thought(self, messages: Sequence[Message], reply: Message, tools: Sequence[Tool]) -> str:
        text = self._split(messages, reply, tools)[1]
        return self.thought_tags.split(text, self._opens_thinking)[1] if self.thought_tags else text

    def _tried(self, messages: Sequence[Message], tools: Sequence[Tool], prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, self.thinking, prompt)
        except RenderError:
            return ""

    def _mend_prompts_after_calls(self) -> None:
        """Mistral's loses its system message. Gemma 4's puts a call's text after the result, and ends the turn."""
        said = [_QUESTION, _CALLING_WITH_TEXT, _RESULT]
        self._misplaces_text = "probe answer" in self._tried(said, [_TOOL], True).partition("probe result")[2]
        prompt = self._tried([_SYSTEM, _QUESTION, _CALLING, _RESULT], [_TOOL], True)
        if prompt and _SYSTEM["content"] not in prompt:
            self.tokenizer.chat_template = _SYSTEM_PREAMBLE + self.tokenizer.get_chat_template()

    def _opens_thought(self, thinking: bool) -> bool:
        return bool(self.thought_tags and self.thought_tags.is_open(self.render([_QUESTION], (), thinking, True)))

    def _special_tokens_in(self, text: str) -> list[str]:
        added = self.tokenizer.added_tokens_decoder
        return [str(added[token].content) for token in self.encode(text) if token in added]

    def _find_end_of_turn(self) -> str:
        whole, name = self.render([_QUESTION, _ANSWER], (), self.thinking), self.tokenizer.name_or_path
        if _QUESTION["content"] not in whole or _ANSWER["content"] not in whole:
            raise InputError(f"The chat template of {name} does not write messages that are plain text.")
        if not (tokens := self._special_tokens_in(whole.rpartition(_ANSWER["content"])[2])):
            raise InputError(
                f"The chat template of {name} ends a turn with no special token of its vocabulary. "
                "Name another in model.chat_template. `plain` suits any model."
            )
        return tokens[0]

    def _find_end_of_call(self) -> list[str]:
        """Gemma 4's turn goes on after a call, which ends where the result is to begin."""
        after = self._tried([_QUESTION, _CALLING], [_TOOL]).partition("probe value")[2]
        return [] if self.end_of_turn in after or not self.renders_tools else self._special_tokens_in(after)[-1:]

    def _find_lead(self) -> str:
        """The space that a template may put before a reply. Any other text there would be read as the model's own."""
        if (lead := self._after_thought([_QUESTION], _ANSWER, ()).partition(_ANSWER["content"])[0]).strip():
            raise InputError(
                f"The chat template of {self.tokenizer.name_or_path} begins each reply with {lead!r}, "
                "which localrl cannot read."
            )
        return lead

    def _renders_tools(self) -> bool:
        text = self._tried([_QUESTION, _CALLING, _RESULT], [_TOOL])
        return all(part in text for part in ("probe description", "probe value", "probe result"))

    def _find_parser(self) -> Parser | None:
        """The one that reads the template's own call. The answer after its result must be readable too."""
        try:
            text = self._after_thought([_QUESTION], _CALLING, [_TOOL])
            answer = self._after_thought([_QUESTION, _CALLING, _RESULT], _ANSWER, [_TOOL])
        except RenderError:
            return None
        parsers = chain[Parser](PARSERS, template_parsers()) if answer.strip() == _ANSWER["content"] else ()
        return next((parser for parser in parsers if parser(text, [_TOOL]) == ("", [_CALL])), None)
