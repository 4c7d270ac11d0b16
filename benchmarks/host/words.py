"""A vocabulary in which each token is one word, so that a client can count tokens by spaces."""

from itertools import count, islice, product
from string import ascii_lowercase

FIRST_WORD_ID = 1024  # Bytes, special tokens and the chat template's pieces have the lower ids.


def words(vocabulary: int) -> list[str]:
    """The words of the ids from FIRST_WORD_ID on. Each is an earlier word and one more letter."""
    spellings = (each for size in count(1) for each in product(ascii_lowercase, repeat=size))
    return ["".join(letters) for letters in islice(spellings, vocabulary - FIRST_WORD_ID)]
