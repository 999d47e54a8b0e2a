"""Keeps the thoughts of earlier replies in the prompt, so that an episode is one token sequence."""

from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message
from localrl.errors import InputError
from localrl.records import Message

_AFTER_THE_LAST_QUERY = "loop.index0 > ns.last_query_index"
"""Qwen's templates render a reply's thought only on this condition."""


def keeps_history(chat: ChatFormat) -> bool:
    """Whether a prompt begins with the one before it, and that one's reply."""
    question: Message = {"role": "user", "content": "probe question"}
    prompt, answer = chat.target([question], reply := assistant_message("probe answer"))
    return chat.decode(chat.prompt([question, reply, question])).startswith(chat.decode(prompt + answer))


def preserve_thinking(chat: ChatFormat) -> None:
    """The template changes in the tokenizer, and so in saved adapters and exports."""
    tokenizer = chat.tokenizer
    template = tokenizer.get_chat_template()
    tokenizer.chat_template = template.replace(_AFTER_THE_LAST_QUERY, "true")
    if not keeps_history(chat):
        tokenizer.chat_template = template
        raise InputError(
            f"agent.preserve_thinking is on, but localrl cannot make the chat template of {tokenizer.name_or_path} "
            "keep earlier thoughts. It can for Qwen3.5's. Turn the setting off."
        )
