"""Each token's share of the decoded text."""

from typing import Any

_PATIENCE = 16  # tokens to wait for the rest of a character before calling its bytes invalid


def check_tokenizer(tokenizer: Any) -> None:
    if isinstance(tokenizer, bytes) or not hasattr(tokenizer, "decode"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")


def token_texts(tokenizer: Any, token_ids: list[int]) -> list[str]:
    """One string for each token of a text, which joined give the text.

    Tokens decoded one by one lose their leading spaces, or come out as U+FFFD where a character's bytes are
    split. So each is decoded after its predecessor, and a character goes to the token that completes it.
    """

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(token_ids[start:end], clean_up_tokenization_spaces=False)

    pieces = []
    context = settled = shown = 0  # decode from `context`; tokens before `settled` end on a whole character
    for end in range(1, len(token_ids) + 1):
        text = decode(context, end)
        if text.endswith("\ufffd") and end < len(token_ids) and end - settled < _PATIENCE:
            pieces.append(text.rstrip("\ufffd")[shown:])
            shown += len(pieces[-1])
        else:
            pieces.append(text[shown:])
            context, settled = settled, end
            shown = len(decode(context, end))
    return pieces
