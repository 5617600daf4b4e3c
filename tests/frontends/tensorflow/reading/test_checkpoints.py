import numpy as np
import pytest

from graphkiln.frontends.tensorflow.reading.checkpoints import masked_crc32c


def bit_by_bit(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    return crc ^ 0xFFFFFFFF


def test_the_reference_gives_the_standard_check_value():
    assert bit_by_bit(b"123456789") == 0xE3069283


@pytest.mark.parametrize("length", [0, 1, 3, 4, 7, 8, 12, 64, 69, 1023, 4100])
def test_every_length(length):
    content = np.random.default_rng(length).bytes(length)
    crc = bit_by_bit(content)
    assert masked_crc32c(content) == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
