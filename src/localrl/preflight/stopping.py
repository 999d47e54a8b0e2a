"""Refuses to train a model that could never learn to end its turn."""

from localrl.chat.format import ChatFormat
from localrl.errors import InputError
from localrl.models.policy import Policy
from localrl.models.token_rows import TOKEN_ROWS, is_untrained


def require_trained_stop(policy: Policy, chat: ChatFormat) -> None:
    """A base model often has its family's template, though it was never trained on that template's tokens."""
    if any(TOKEN_ROWS in name for name in policy.parameters()):
        return
    head, tokenizer = policy.head_weight, chat.tokenizer
    spare = [
        token for token in (*tokenizer.added_tokens_decoder, *range(len(tokenizer), len(head))) if token < len(head)
    ]
    if is_untrained(head, chat.encode(chat.end_of_turn)[-1], spare):
        advice = "Set model.chat_template, as to `qwen3` or `chatml`, and that token is trained too"
        raise InputError(
            f"{policy.settings.name} was never trained on {chat.end_of_turn}, which ends its turns, and LoRA alone "
            f"could not teach it to stop. {advice}{', in a new adapter' * bool(policy.settings.adapter)}."
        )
