"""Winograd convolution of groups that have fewer channels than a vector has lanes.

A panel is one vector of filters, and so spans several groups. As in depthwise convolution, each of
a group's channels in turn is broadcast over the group's lanes.
"""

from graphkiln.backends.cpu.codegen.transposes import Span
from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.template import Region
from graphkiln.backends.cpu.templates.winograd import Corner, Winograd
from graphkiln.ir.sizes import Size


class NarrowWinograd(Winograd):
    def _groups(self) -> int:
        return self.channels // self.context.lanes

    def _add_products(self, code: Function, total: str, channels: str, weights: str) -> None:
        """`weights` points to a vector for each of a group's channels."""
        vector = code.declare("vf32", "channels", f"load_f32({channels})")
        for k in range(self.depth):
            weight = f"load_f32({weights} + {k * self.context.lanes})"
            code.line(
                f"{total} = fma_f32(GK_SPREAD({vector}, {self.depth}, {k}), {weight}, {total});"
            )

    def _multiply(
        self, code: Function, region: Region, count: Size, panel: str, vectors: int
    ) -> None:
        lanes = self.context.lanes
        with (
            code.loop("tile", 0, count, unroll=False) as tile,
            code.loop("point", 0, self.points, unroll=False) as point,
        ):
            position, total = tile * self.points + point, code.declare("vf32", "sum", "{0}")
            channels = f"points + {code.size(position * self.point_stride + self.member * lanes)}"
            self._add_products(
                code, total, channels, f"{panel} + {code.size(point * self.depth * lanes)}"
            )
            code.line(f"store_f32(products + {code.size(position * lanes)}, {total});")

    def _convolve_directly(self, code: Function, corner: Corner, filters: Span) -> None:
        assert self.op.weights.value is not None
        weights, lanes = (
            code.packed(self._by_group(self.op.weights.value).copy()),
            self.context.lanes,
        )
        self._find_pixels(code, corner, unroll=False)

        def convolve() -> None:
            with code.loop("result", 0, self.tile**2, unroll=False) as k:
                code.line(f"results[{k}] = splat_f32(0);")
                with code.loop("tap", 0, 9, unroll=False) as tap:
                    pixel = (k // self.tile + tap // 3) * (self.tile + 2) + k % self.tile + tap % 3
                    channels = f"pixels[{code.size(pixel)}] + {code.size(self.member * lanes)}"
                    own = f"{weights} + {code.size((self.member * 9 + tap) * self.depth * lanes)}"
                    self._add_products(code, f"results[{k}]", channels, own)

        self._finish(code, corner, filters, convolve, unroll=False)
