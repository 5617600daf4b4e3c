"""zlib's CRC-32 at the speed of memory, for files that bring no native code to do it.

The CRC's polynomial divides x^91639 + x^41678 + 1, and so its eighth power too. The remainder by
that multiple has the same CRC, and takes only two XORs for each byte. native/checksum.c does the
same with a shorter multiple.
"""

import zlib

import numpy as np

_DEGREE = 91639
_STEP = _DEGREE - 41678
_STEPS_IN_THE_WINDOW = 8
# These bytes take a register of zeros to the ones that the CRC starts from.
_PREFIX = (0x62, 0xF5, 0x26, 0x92)


class Crc32:
    def __init__(self) -> None:
        self._window = np.zeros(_DEGREE + _STEPS_IN_THE_WINDOW * _STEP, np.uint8)
        self._window[_DEGREE - len(_PREFIX) : _DEGREE] = _PREFIX
        self._end = _DEGREE

    def update(self, data: bytes | memoryview) -> None:
        window, message = self._window, np.frombuffer(data, np.uint8)
        for first in range(0, len(message), _STEP):
            part, start = message[first : first + _STEP], self._end
            if start + len(part) > len(window):
                window[:_DEGREE] = window[start - _DEGREE : start]
                start = _DEGREE
            self._end = end = start + len(part)
            folded = np.bitwise_xor(part, window[start - _STEP : end - _STEP], window[start:end])
            folded ^= window[start - _DEGREE : end - _DEGREE]

    def value(self) -> int:
        # The last _DEGREE bytes are the remainder, once the XORs among them have been undone.
        last = self._window[self._end - _DEGREE : self._end]
        remainder = last.copy()
        remainder[_STEP:] ^= last[:-_STEP]
        return zlib.crc32(remainder.data, 0xFFFFFFFF)
