"""What the command line needs of a tokenizer, whether a model's or a GGUF file's."""

from collections.abc import Mapping
from typing import Any, Protocol

from transformers.utils.chat_template_utils import render_jinja_template

# Configs often list only the end of a document, and leave out the end of a chat's turn.
END_NAMES = {
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>",
    "<end_of_turn>", "<turn|>", "<|endoftext|>", "<|end_of_text|>",
}  # fmt: skip


class Tokenizer(Protocol):
    vocabulary: Mapping[str, int]
    ends: set[int]  # The tokens that end a turn.

    def encode(self, text: str, raw: bool, thinks: bool | None = None) -> list[int]:
        """Encodes the text, as a user's turn if there is a chat template and `raw` is false.
        `thinks` turns the model's reasoning on or off, and None leaves that to the template."""

    def decode(self, ids: list[int]) -> str:
        """Decodes without control tokens. An unfinished character becomes U+FFFD."""


def named_ends(vocabulary: Mapping[str, int]) -> set[int]:
    names = {name for name in END_NAMES if name in vocabulary}
    if {"<|return|>", "<|call|>"} <= names:  # In gpt-oss, <|end|> only ends the reasoning.
        names.discard("<|end|>")
    return {vocabulary[name] for name in names}


def render_chat(
    template: str, text: str, special_tokens: dict[str, Any], thinks: bool | None
) -> str:
    switch = {} if thinks is None else {"enable_thinking": thinks}
    try:
        (rendered, other), _ = render_jinja_template(
            [[{"role": "user", "content": content}] for content in (text, f"?{text}?")],
            chat_template=template.removeprefix("\ufeff"),  # An editor's byte order mark.
            add_generation_prompt=True,
            **special_tokens,
            **switch,
        )
    except Exception as cause:  # A template is a program, so it can raise anything.
        raise ValueError(f"the chat template fails ({cause}); --raw leaves it out") from None
    if rendered == other:
        raise ValueError("the chat template leaves out the prompt; --raw goes without it")
    # Templates without the switch, such as QwQ's, open a thought. An empty one ends it.
    if thinks is False and rendered.rstrip().endswith("<think>"):
        rendered = rendered.rstrip() + "\n\n</think>\n\n"
    return str(rendered)
