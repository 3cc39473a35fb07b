"""How each library lays a 4-bit matrix out in tensors, and reading a part of one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pallas_kernels.quantized.weight import Format

from ..families.naming import Rows
from .tensors import Tensor

NIBBLES = 8  # in a word


class Packing(NamedTuple):
    """How a module's tensors' names end, and their layout. Nibble 0 is a word's lowest."""

    format: Format
    codes: str
    scales: str
    zeros: str | None = None
    global_scale: str | None = None
    group_index: str | None = None
    # The codes' axes, of which the packed one is divided. Scales have them in the same order.
    layout: Literal["out, in/8", "in/8, out", "in, out/8"] = "out, in/8"
    nibble_of_row: tuple[int, ...] = tuple(range(NIBBLES))  # in words that hold 8 rows
    zero_offset: int = 0  # added to the stored zero points
    divides: bool = False  # by the global scale

    @property
    def is_transposed(self) -> bool:
        return self.layout != "out, in/8"


_GPTQ = Packing("int4", "qweight", "scales", "qzeros", group_index="g_idx", layout="in/8, out")
# By method, and then by the dtype of the codes.
PACKINGS: Mapping[str, Mapping[str, Packing]] = {
    "modelopt": {"U8": Packing("nvfp4", "weight", "weight_scale", global_scale="weight_scale_2")},
    "compressed-tensors": {
        "I32": Packing(
            "int4", "weight_packed", "weight_scale", "weight_zero_point", group_index="weight_g_idx"
        ),
        "U8": Packing(
            "nvfp4", "weight_packed", "weight_scale", global_scale="weight_global_scale",
            divides=True,
        ),
    },
    "gptq": {"I32": _GPTQ._replace(zero_offset=1)},
    "gptq_v2": {"I32": _GPTQ},
    "awq": {"I32": _GPTQ._replace(layout="in, out/8", nibble_of_row=(0, 4, 1, 5, 2, 6, 3, 7))},
}  # fmt: skip


@dataclass(frozen=True)
class PackedMatrix:
    """A module's 4-bit weight on disk. With `rows`, only those are read."""

    packing: Packing
    group_size: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None  # None if all are 8
    global_scale: Tensor | None = None
    rows: Rows | None = None

    def read(self, rows: range, columns: range, group_size: int) -> list[np.ndarray]:
        """Bytes of two codes, and the scales and any zero points of groups of `group_size`."""
        wanted = np.arange(rows.start, rows.stop)
        if self.rows:
            _, period, start, size = self.rows
            wanted = wanted // size * period + start + wanted % size
        words = slice(wanted[0] // NIBBLES, wanted[-1] // NIBBLES + 1)
        span = slice(NIBBLES * words.start, NIBBLES * words.stop)
        groups = _as_index(np.arange(columns.start, columns.stop, group_size) // self.group_size)
        found = [self._codes(span, words, columns), self._table(self.scales)[span, groups]]
        _check_finite(found[1], self.scales)
        if self.zeros:
            found.append(self._zeros(self.zeros, span, words)[:, groups])
        return [x[_as_index(wanted - span.start)] for x in found]

    def multiplier(self) -> float:
        """What all of an NVFP4 matrix is multiplied by."""
        assert self.global_scale
        [scale] = self.global_scale.as_scales()
        if self.packing.divides and not scale:
            raise ValueError(f"{self.global_scale.name} in {self.global_scale.file} is 0")
        return 1 / float(scale) if self.packing.divides else float(scale)

    def _table(self, tensor: Tensor) -> np.ndarray:
        """A tensor with the rows of the weight on its first axis."""
        values = tensor.map().reshape(-1, tensor.shape[-1])
        return values.T if self.packing.is_transposed else values

    def _codes(self, span: slice, words: slice, columns: range) -> np.ndarray:
        table, start, stop = self._table(self.codes), columns.start, columns.stop
        if not self.packing.is_transposed:
            return table.view(np.uint8)[span, start // 2 : -(-stop // 2)]
        if self.packing.layout == "in/8, out":
            by_row = table[span, start // NIBBLES : stop // NIBBLES]
        else:
            squares = _transposed_nibbles(table[words, start:stop].T.view(np.uint32))
            by_row = squares[:, list(self.packing.nibble_of_row)].T
        return np.ascontiguousarray(by_row).view(np.uint8).reshape(-1, len(columns) // 2)

    def _zeros(self, tensor: Tensor, span: slice, words: slice) -> np.ndarray:
        table = self._table(tensor)
        if tensor.dtype == "I8":  # early compressed-tensors left them signed and unpacked
            return (table[span] + 8).astype(np.uint8)
        shifts = 4 * np.array(self.packing.nibble_of_row, np.int32)[:, None]
        zeros = ((table[words, None] >> shifts) & 15) + self.packing.zero_offset
        return zeros.astype(np.uint8).reshape(-1, table.shape[1])


def are_all_eight(zeros: Tensor, packing: Packing) -> bool:
    """Whether the zero points are those of symmetric weights."""
    byte = 0 if zeros.dtype == "I8" else 0x11 * (8 - packing.zero_offset)
    return bool((zeros.map().view(np.uint8) == byte).all())


def are_in_order(group_index: Tensor, group_size: int) -> bool:
    """Whether each group is a run of columns. compressed-tensors writes -1 for that."""
    groups = group_index.map()
    return np.array_equal(groups, np.arange(len(groups)) // group_size) or bool(
        (groups == -1).all()
    )


def _transposed_nibbles(words: np.ndarray) -> np.ndarray:
    """From [8m, n] to [m, 8, n], where nibble i of word [m, j] is nibble j of word [8m + i]."""
    words, width = words.copy(order="C"), words.shape[1]
    for nibbles, mask in (1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF):
        upper, lower = words.reshape(-1, 2, nibbles * width).swapaxes(0, 1)
        differing = ((upper >> 4 * nibbles) ^ lower) & mask
        lower ^= differing
        upper ^= differing << 4 * nibbles
    return words.reshape(-1, NIBBLES, width)


def _as_index(numbers: np.ndarray) -> slice | np.ndarray:
    """A slice where one will do, since it copies nothing."""
    return slice(numbers[0], numbers[-1] + 1) if (np.diff(numbers) == 1).all() else numbers


def _check_finite(scales: np.ndarray, tensor: Tensor) -> None:
    """By their bits: NumPy is slow with narrow floats."""
    bits, sign = f"u{scales.itemsize}", 1 << (8 * scales.itemsize - 1)
    largest = np.array((scales.view(bits) & (sign - 1)).max(), bits).view(scales.dtype)
    if not np.isfinite(largest):
        raise ValueError(f"{tensor.name} in {tensor.file} has a scale that is not finite")
