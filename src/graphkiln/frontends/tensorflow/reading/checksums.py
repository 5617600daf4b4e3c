"""CRC-32C over whole arrays. The standard library has only the other polynomial."""

import functools

import numpy as np

from graphkiln.frontends.tensorflow.graph.attributes import Array

_POLYNOMIAL = 0x82F63B78
_ONES = 0xFFFFFFFF
_MASK_OFFSET = 0xA282EAD8


def _shifted(state: Array, bits: int) -> Array:
    for _ in range(bits):
        state = (state >> 1) ^ (state & 1) * np.uint32(_POLYNOMIAL)
    return state


def _mapped(table: Array, words: Array) -> Array:
    octets = np.ascontiguousarray(words, "<u4").view(np.uint8).reshape(*words.shape, 4)
    result: Array = functools.reduce(
        np.bitwise_xor, (table[k].take(octets[..., k]) for k in range(4))
    )
    return result


@functools.cache
def _advance(level: int) -> Array:
    """What 2**level words of zeros make of each value of each byte of the state."""
    if level:
        return _mapped(_advance(level - 1), _advance(level - 1))
    return _shifted(
        np.arange(256, dtype=np.uint32) << np.arange(0, 32, 8, dtype=np.uint32)[:, None], 32
    )


def stored_checksum(content: bytes) -> int:
    """In the scrambled form that checkpoints hold."""
    state, odd = np.array([_ONES], np.uint32), len(content) % 4
    for byte in content[:odd]:
        state = _shifted(state ^ byte, 8)
    words = np.frombuffer(content, "<u4", offset=odd).copy()
    if words.size:
        words[0] ^= state[0]
        # The sum is linear, so the front of the message can be folded onto what follows it.
        while words.size > 1:
            level = (words.size - 1).bit_length() - 1
            front, kept = words.size - 2**level, 2**level
            words[kept:] ^= _mapped(_advance(level), words[:front])
            words = words[front:]
        state = _mapped(_advance(0), words)
    crc = int(state[0]) ^ _ONES
    return ((crc >> 15 | crc << 17) + _MASK_OFFSET) & _ONES
