"""The 4-bit tables and the byte layout of a packed row. docs/format.md is the specification."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

# NF4 weights are stored as version 1. Anything else takes the first version that can say it.
FORMAT_VERSION = 1
LATEST_VERSION = 3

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

# Each that has a zero is ordered so that ZERO_CODE is zero: padding then needs no table.
TABLES: dict[str, tuple[float, ...]] = {
    "nf4": NF4_VALUES,
    # E2M1, the values of MXFP4 and NVFP4.
    "fp4": (-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, -0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0),
    "int4": (*map(float, range(-7, 8)), -8.0),
    # llama.cpp's non-linear table, in its order.
    "iq4_nl": tuple(
        map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
    ),
}
# The bytes of a scale. E4M3 scales are multiplied, or divided, by a float32 for the whole tensor.
SCALE_TYPES = {"float16": 2, "e8m0": 1, "e4m3": 1, "e4m3_divided": 1}
# What `table=` chooses, other than NF4: the table, block size and scale type that its servers need.
SERVED = {
    "int4": ("int4", 32, "float16"),
    "iq4_nl": ("iq4_nl", 32, "float16"),
    "mxfp4": ("fp4", 32, "e8m0"),
    "nvfp4": ("fp4", 16, "e4m3"),
}

# Codes are stored in runs of this many columns, in the order that tensor cores read them.
RUN = 32
BLOCK_SIZES = tuple(2**n for n in range(4, 13))
MAX_SCALER_BLOCK_SIZE = 16384


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


@dataclass(frozen=True)
class RowFormat:
    """How a row of `columns` weights is packed: codes, scales, group words, offsets, padding."""

    columns: int
    block_size: int = 64
    scaler_block_size: int = 256
    double_quant: bool = True
    # Does not change the layout. It travels along so that later writes quantize the same way.
    search: bool = True
    table: str = "nf4"
    # One of SCALE_TYPES, which takes the place of `double_quant`.
    scale_type: str | None = None
    # Whether each block has a zero point.
    offsets: bool = False
    # The last three fields in one string, as operators take them.
    encoding: str = field(init=False, repr=False, compare=False)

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
        if self.scale_type is not None:
            if self.scale_type not in SCALE_TYPES or self.table == "nf4":
                raise ValueError(
                    f"scale_type is {self.scale_type!r}; use None, or with another table than nf4 "
                    f"one of {', '.join(SCALE_TYPES)}."
                )
            object.__setattr__(self, "double_quant", False)
        if self.offsets and self.table != "int4":
            raise ValueError(f"Only the table int4 takes offsets, not {self.table}.")
        more = f"/{self.scale_type or ''}/{'offsets' if self.offsets else ''}"
        object.__setattr__(self, "encoding", self.table + more.rstrip("/"))

    @property
    def values(self) -> tuple[float, ...]:
        """What each code stands for, before its block's scale."""
        return TABLES[self.table]

    @property
    def version(self) -> int:
        if self.scale_type or self.offsets or self.table == "iq4_nl":
            return 3
        return FORMAT_VERSION if self.table == "nf4" else 2

    @property
    def served_as(self) -> str | None:
        """The `table=` that gives this format, if it is one of SERVED."""
        own = self.table, self.block_size, self.scale_type
        names = (name for name, fields in SERVED.items() if fields == own and not self.offsets)
        return next(names, None)

    @property
    def has_tensor_scale(self) -> bool:
        return self.scale_type in ("e4m3", "e4m3_divided")

    @property
    def scale_bytes(self) -> int:
        return SCALE_TYPES[self.scale_type] if self.scale_type else 1 if self.double_quant else 4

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
        """Of the group words, or of the tensor scale."""
        return self.scales_offset + 4 * ceil_div(self.blocks * self.scale_bytes, 4)

    @property
    def offsets_offset(self) -> int:
        words = min(self.blocks, 1) if self.has_tensor_scale else self.groups
        return self.groups_offset + 4 * words

    @property
    def padding_offset(self) -> int:
        return self.offsets_offset + (self.blocks if self.offsets else 0)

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
        return self.columns, self.block_size, group, self.encoding


def format_for(
    columns: int,
    block_size: int | None = None,
    scaler_block_size: int = 256,
    double_quant: bool = True,
    search: bool = True,
    table: str = "nf4",
) -> RowFormat:
    """The format that these options of `to_nf4` ask for."""
    name = table.lower() if isinstance(table, str) else None
    if name == "nf4":
        size = 64 if block_size is None else block_size
        return RowFormat(columns, size, scaler_block_size, double_quant, search)
    if name not in SERVED:
        raise ValueError(f"table is {table!r}; use one of nf4, {', '.join(SERVED)}.")
    values, size, scale_type = SERVED[name]
    if block_size not in (None, size):
        raise ValueError(
            f"block_size is {block_size!r}, but servers hold {name} in blocks of {size}. "
            "Leave block_size out."
        )
    return RowFormat(columns, size, scaler_block_size, double_quant, search, values, scale_type)
