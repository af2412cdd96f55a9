"""Narrow signed words as the balanced digits of 32-bit numbers, which add as the words do."""

from .base import check, lib, pointer


def fold(words: memoryview, word_bytes: int) -> None:
    """Rewrite each 4 bytes of words `w` as `sum(w[i] << 8 * word_bytes * i)`, modulo 2^32."""
    check(lib.secagg_fold_digits(pointer(words, words.nbytes), words.nbytes, word_bytes))


def unfold(words: memoryview, word_bytes: int) -> None:
    """Undo `fold`. A sum of folded words comes back right if each word's sum fits in a word."""
    check(lib.secagg_unfold_digits(pointer(words, words.nbytes), words.nbytes, word_bytes))
