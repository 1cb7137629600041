"""The 4-bit tables and the byte layout of a packed row. docs/format.md is the specification."""

from __future__ import annotations

from dataclasses import dataclass, replace

# NF4 weights are stored as version 1. What its reader would misread is stored as version 2.
FORMAT_VERSION = 1
LATEST_VERSION = 2

# From "QLoRA: Efficient Finetuning of Quantized LLMs" (Dettmers et al., 2023), appendix E.
NF4_VALUES = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
ZERO_CODE = NF4_VALUES.index(0.0)

# Each is ordered so that ZERO_CODE is zero: padding then needs no table.
TABLES: dict[str, tuple[float, ...]] = {
    "nf4": NF4_VALUES,
    # E2M1, the values of MXFP4 and NVFP4.
    "fp4": (-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, -0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0),
    "int4": (*map(float, range(-7, 8)), -8.0),
}

# Codes are stored in runs of this many columns, in the order that tensor cores read them.
RUN = 32
BLOCK_SIZES = tuple(2**n for n in range(4, 13))
MAX_SCALER_BLOCK_SIZE = 16384


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


@dataclass(frozen=True)
class RowFormat:
    """How a row of `columns` weights is packed: codes, scales, group words, zero padding."""

    columns: int
    block_size: int = 64
    scaler_block_size: int = 256
    double_quant: bool = True
    # Does not change the layout. It travels along so that later writes quantize the same way.
    search: bool = True
    table: str = "nf4"

    def __post_init__(self) -> None:
        if type(self.block_size) is not int or self.block_size not in BLOCK_SIZES:
            raise ValueError(
                f"block_size is {self.block_size!r}; use a power of two from 16 to 4096."
            )
        group = self.scaler_block_size
        if type(group) is not int or not 1 <= group <= MAX_SCALER_BLOCK_SIZE:
            raise ValueError(
                f"scaler_block_size is {group!r}; use an integer from 1 to {MAX_SCALER_BLOCK_SIZE}."
            )
        for name, flag in (("double_quant", self.double_quant), ("search", self.search)):
            if type(flag) is not bool:
                raise ValueError(f"{name} is {flag!r}; use True or False.")
        if self.table not in TABLES:
            raise ValueError(f"table is {self.table!r}; use one of {', '.join(TABLES)}.")

    @property
    def values(self) -> tuple[float, ...]:
        """What each code stands for, before its block's scale."""
        return TABLES[self.table]

    @property
    def version(self) -> int:
        return FORMAT_VERSION if self.table == "nf4" else LATEST_VERSION

    @property
    def blocks(self) -> int:
        return ceil_div(self.columns, self.block_size)

    @property
    def groups(self) -> int:
        return ceil_div(self.blocks, self.scaler_block_size) if self.double_quant else 0

    @property
    def scales_offset(self) -> int:
        return ceil_div(self.columns, RUN) * RUN // 2

    @property
    def groups_offset(self) -> int:
        words = ceil_div(self.blocks, 4) if self.double_quant else self.blocks
        return self.scales_offset + 4 * words

    @property
    def padding_offset(self) -> int:
        return self.groups_offset + 4 * self.groups

    @property
    def row_bytes(self) -> int:
        return ceil_div(self.padding_offset, 16) * 16

    def with_columns(self, columns: int) -> RowFormat:
        return self if columns == self.columns else replace(self, columns=columns)

    def same_layout(self, other: RowFormat) -> bool:
        """Whether the same bytes mean the same values in both formats."""
        return self is other or self._layout() == other._layout()

    def _layout(self) -> tuple[int, int, int | None, str]:
        group = min(self.scaler_block_size, self.blocks) if self.double_quant else None
        return self.columns, self.block_size, group, self.table
