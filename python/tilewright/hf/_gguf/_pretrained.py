"""A GGUF file's tokenizer with the interface of transformers."""

from typing import Any

from transformers import PreTrainedTokenizer

from ..._library import UnsupportedError
from ._file import File
from ._tokenizer import FileTokenizer


class GGUFTokenizer(PreTrainedTokenizer):  # type: ignore[misc]
    """transformers batches, pads, truncates and renders chats, and the file's rules do the rest."""

    model_input_names = ("input_ids", "attention_mask")

    def __init__(self, file: File) -> None:
        own = self._own = FileTokenizer(file)
        named: dict[str, Any] = own.named_tokens()
        named.setdefault("pad_token", named.get("eos_token"))
        super().__init__(
            **named, chat_template=own.template, padding_side="left", name_or_path=file.path
        )

    @property
    def vocab_size(self) -> int:
        return len(self._own.tokens)

    def __len__(self) -> int:
        return self.vocab_size

    def get_vocab(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self._own.tokens)}

    def _add_tokens(self, new_tokens: Any, special_tokens: bool = False) -> int:
        for token in map(str, new_tokens):
            if token not in self._own.vocabulary:
                raise UnsupportedError(f"a GGUF file's tokenizer takes no new token, as {token!r}")
        return 0

    def tokenize(self, text: str, **options: Any) -> list[str]:
        is_plain = options.get("split_special_tokens", self.split_special_tokens)
        return [self._own.tokens[number] for number in self._own.numbers(text, not is_plain)]

    def _convert_token_to_id(self, token: str) -> int | None:
        number = self._own.vocabulary.get(token)
        return self._own.vocabulary.get(self.unk_token) if number is None else number

    def _convert_id_to_token(self, index: int) -> str:
        return str(self._own.tokens[index])

    def build_inputs_with_special_tokens(self, ids: list[int], second: Any = None) -> list[int]:
        return self._own.framed([*ids, *(second or [])])

    def get_special_tokens_mask(
        self, ids: list[int], second: Any = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        if already_has_special_tokens:
            return [int(self._own.is_control(number)) for number in ids]
        blanks = [-1] * (len(ids) + len(second or []))
        return [int(number >= 0) for number in self._own.framed(blanks)]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def _decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return self._own.decode(ids, shows_control=not skip_special_tokens)

    def save_pretrained(self, *arguments: Any, **options: Any) -> Any:
        raise UnsupportedError("a GGUF file's tokenizer cannot be saved apart from the file")
