"""Every byte of a sum tag, in plain integers. It shares no code with libsecagg.

A part is named by its number and by the size of its tag, which gives its prime. Words are the
integers that they stand for; `integers` reads them from bytes.
"""

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

NARROW, WIDE = 16, 80
PRIMES = {NARROW: 2**61 - 1, WIDE: 2**521 - 1}
BLOCK_WORDS = 1024
FACTOR_BITS = 60


def integers(data, word_bytes):
    """Words of 64 bytes are unsigned, and all others are signed."""
    return [
        int.from_bytes(data[at : at + word_bytes], "little", signed=word_bytes != 64)
        for at in range(0, len(data), word_bytes)
    ]


def stream(key, section, start, size):
    """Return `size` bytes from byte `start` on, of AES-256-CTR from the counter section * 2^64."""
    counter, skip = section * 2**64 + start // 16, start % 16
    cipher = Cipher(algorithms.AES(key), modes.CTR(counter.to_bytes(16, "big"))).encryptor()
    return cipher.update(bytes(skip + size))[skip:]


def factors(key, section, first, count):
    draws = integers(stream(key, section, 8 * first, 8 * count), 8)
    return [draw % 2**FACTOR_BITS for draw in draws]


def hash_of(key, part, tag_bytes, words, first=0):
    """Return h of a part whose words from number `first` on are `words`, and otherwise zero."""
    first_block = first // BLOCK_WORDS
    places = factors(key, 0, 0, BLOCK_WORDS)
    blocks = factors(key, 2 * part + 1, first_block, len(words) // BLOCK_WORDS + 2)
    total = 0
    for number, word in enumerate(words, first):
        block, place = divmod(number, BLOCK_WORDS)
        total += blocks[block - first_block] * places[place] * word
    return total % PRIMES[tag_bytes]


def pad(key, part, tag_bytes, position):
    draw = stream(key, 2 * part + 2, position * tag_bytes, tag_bytes)
    return int.from_bytes(draw, "little") % PRIMES[tag_bytes]


def multiple_limit(tag_bytes, nodes):
    return 2 ** (8 * tag_bytes) // (nodes * PRIMES[tag_bytes])


def tag(key, part, tag_bytes, words, position, nodes, seed, random=False):
    """Return a node's tag, as bytes. `seed` is its own secret, which no other party needs."""
    draw = stream(seed, 0, (32 + WIDE) * part, 32 + WIDE)
    if random:
        return draw[32 : 32 + tag_bytes]
    prime = PRIMES[tag_bytes]
    residue = (hash_of(key, part, tag_bytes, words) + pad(key, part, tag_bytes, position)) % prime
    multiple = int.from_bytes(draw[:32], "little") % multiple_limit(tag_bytes, nodes)
    return (residue + multiple * prime).to_bytes(tag_bytes, "little")


def matches(key, part, words, summed_tag, positions):
    """Check one part of a sum. `summed_tag` is bytes, and `words` are the sum's."""
    if not positions or len(set(positions)) != len(positions):
        return False
    tag_bytes = len(summed_tag)
    pads = sum(pad(key, part, tag_bytes, position) for position in positions)
    expected = hash_of(key, part, tag_bytes, words) + pads
    return (int.from_bytes(summed_tag, "little") - expected) % PRIMES[tag_bytes] == 0
