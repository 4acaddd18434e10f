"""Prints a text as its tokens arrive, and records their times."""

import time

from .._calls import Tensor
from .._tokenizer import Tokenizer


class Streamer:
    """A streamer for `generate`. A token's text depends on its neighbours: a character may span
    several tokens, and SentencePiece drops a leading space. So new tokens are decoded after the
    last ones that were printed, or at first after `context`."""

    def __init__(self, tokenizer: Tokenizer, context: list[int]) -> None:
        self.times: list[float] = []  # Of the prompt, and then of each token.
        self._tokenizer, self._printed = tokenizer, context
        self._waiting: list[int] = []

    def _new_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._printed + self._waiting)[len(decode(self._printed)) :]

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 1 or (token := int(tokens)) in self._tokenizer.ends:
            return
        self._waiting.append(token)
        if (text := self._new_text()) and not text.endswith("\ufffd"):
            print(text, end="", flush=True)
            self._printed, self._waiting = self._waiting, []

    def end(self) -> None:
        print(self._new_text(), flush=True)
