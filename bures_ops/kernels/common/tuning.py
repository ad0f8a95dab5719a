"""Every tile size, and which problem gets which. Nothing is timed at run time.

The choices rest on register and shared-memory use in ahead-of-time builds. No card has tuned them.
"""

import functools
from typing import Any, NamedTuple

import torch

from . import dry_run


class Card(NamedTuple):
    shared: int  # bytes of shared memory that one program may use
    multiprocessors: int
    architecture: int

    @property
    def wide_tensor_cores(self) -> bool:
        """Whether every supported Triton multiplies float64 on them. Plain products need more registers."""
        return self.architecture in (80, 90)


H100 = Card(shared=232_448, multiprocessors=132, architecture=90)


def card(device: torch.device) -> Card:
    dry = dry_run.current()
    return _card(device if dry is None else dry.device)


@functools.cache
def _card(device: torch.device) -> Card:
    """The interpreter makes the choices that an H100 would get."""
    if device.type != "cuda":
        return H100
    properties: Any = torch.cuda.get_device_properties(device)
    architecture = 10 * properties.major + properties.minor
    return Card(properties.shared_memory_per_block_optin, properties.multi_processor_count, architecture)


class Config:
    """Warps per program, depth of the load pipeline, and tile sizes by their names in the kernel."""

    def __init__(self, warps: int, stages: int = 1, **tiles: int) -> None:
        self.warps, self.stages, self.tiles = warps, stages, tiles

    def count(self, tile: str, size: int) -> int:
        """How many tiles cover `size`."""
        return -(-size // self.tiles[tile])

    def __repr__(self) -> str:
        return f"Config(warps={self.warps}, stages={self.stages}, {self.tiles})"


# Problems up to these sizes come in thousands, so they get small programs.
TINY, NARROW = 32, 16
# float32 elements in the widest load.
VECTOR = 4

_STRIP = Config(8, ROWS=256, COLUMNS=32)
_SHORT_STRIP = Config(16, ROWS=128, COLUMNS=32)
_TINY_STRIP = Config(2, ROWS=32, COLUMNS=32)
_PRODUCT = Config(4, 2, TILE=64, DEPTH=32)
_WIDE_PRODUCT = Config(4, 2, TILE=32, DEPTH=32)
_TINY_PRODUCT = Config(2, TILE=32, DEPTH=32)
_ITERATION = Config(4, 3, TILE=64, DEPTH=64)
_WIDE_ITERATION = Config(4, 3, TILE=64, DEPTH=16)
# By the height of X, and by whether the card is an sm_90, whose products read straight from shared memory.
_STEP_IN_STRIPS = {
    (height, direct): Config(*shape, HEIGHT=height, LENGTH=2**16 // height, WIDTH=16, TILE=64)
    for height in (128, 256)
    for direct, shape in ((True, (4, 3)), (False, (8, 2)))
}
_SYLVESTER = Config(4, TILE=32, DEPTH=32)
_ON_CHIP = {size: Config(max(size // 16, 1), SIZE=size) for size in (16, 32, 64, 128)}
_PANEL = Config(8, ROWS=64, COLUMNS=128)
_TINY_PANEL = Config(1, ROWS=32, COLUMNS=32)
_COVARIANCE = Config(4, 2, TILE=32, DEPTH=64)
_PLAIN_COVARIANCE = Config(8, 2, TILE=32, DEPTH=32)
_NARROW_COVARIANCE = Config(2, TILE=16, DEPTH=32)
_SOLVE = Config(4, BLOCK=32, COLUMNS=32)
_PLAIN_SOLVE = Config(8, BLOCK=32, COLUMNS=32)
_PLAIN_SYLVESTER = Config(8, SIZE=32)
_NARROW_SOLVE = Config(1, BLOCK=16, COLUMNS=16)
_FEATURE_PRODUCT = Config(8, 2, ROWS=16, COLUMNS=64, DEPTH=32)
_NARROW_FEATURE_PRODUCT = Config(2, ROWS=32, COLUMNS=16, DEPTH=16)
_OVERLAP = Config(16, BLOCK=16384)
_TINY_OVERLAP = Config(2, BLOCK=1024)

VECTORISED = (_STRIP, _PRODUCT)
BALANCE = Config(4, TILE=32)
MISFIT = Config(4, BLOCK=1024)
PACK = Config(8, TILE=64, BLOCK=8192)
PARTIAL_SUMS = Config(4, BLOCK=512, PARTS=8)
THREAD_EACH = Config(4, BLOCK=128)

# One program takes a whole batch's statistics up to this many elements; beyond, up to so many share them.
STATISTICS_ALONE, STATISTICS_GROUPS = 8192, 64
# Each program that packs M first reads all of it, so there are few.
PACK_PROGRAMS = 16
# Matrices of these sizes get a thread each. A gradient's sum over pairs is split to employ about so many.
THREAD_SIZES, BUSY_THREADS = (2, 3), 2**16
# Up to this size a definite problem gets a program. By tile size, a multiprocessor holds about so many.
LARGEST_IN_A_PROGRAM, _RESIDENT = 64, {16: 8, 32: 4, 64: 2}
# One program sums <P, M> up to this many elements.
OVERLAP_ALONE = 2**18
# One program checks a factor up to this size.
MISFIT_ALONE = 256
# A Cholesky factor up to the first size is one panel. Larger ones go by panels of the second.
ONE_PANEL, PANEL_ROWS = 128, 64
# The tiled iteration sums along M's longer side. Past this length, float32 sums of equal terms drift.
LONGEST_FLOAT32_SIDE = 2**15
# A program's share of a split reduction is at least this long.
LEAST_SHARE = 256
LONGEST_SHARE = 2**15  # a float32 sum of equal terms drifts past the contract at about twice this


def strip(dtype: torch.dtype, rows: int, d: int) -> Config:
    if dtype == torch.float32 and rows <= TINY:
        return _TINY_STRIP
    return _STRIP if dtype == torch.float32 and d % VECTOR == 0 else _SHORT_STRIP


def product(dtype: torch.dtype, size: int) -> Config:
    """For a result with at most `size` rows and columns."""
    if dtype == torch.float64:
        return _WIDE_PRODUCT
    return _TINY_PRODUCT if size <= TINY else _PRODUCT


def iteration(dtype: torch.dtype) -> Config:
    return _WIDE_ITERATION if dtype == torch.float64 else _ITERATION


def polar_on_chip(dtype: torch.dtype, size: int, device: torch.device) -> Config | None:
    """None if the matrix does not fit. Two split 128 x 128 operands take 128 KB."""
    roomy = card(device).shared >= 128 * 1024
    return _on_chip(size, 128 if roomy and dtype == torch.float32 else 64)


def program_each(size: int) -> Config:
    config = _on_chip(size, LARGEST_IN_A_PROGRAM)
    assert config is not None
    return config


def resident_programs(size: int, device: torch.device) -> int:
    return card(device).multiprocessors * _RESIDENT[program_each(size).tiles["SIZE"]]


def polar_strips(
    dtype: torch.dtype, entries: int, short: int, long: int, device: torch.device
) -> Config | None:
    """None where three launches a step should win: they take half the products, spread over more programs."""
    height = 128 if short <= 128 else 256
    config = _STEP_IN_STRIPS[height, card(device).architecture == 90]
    fits = dtype == torch.float32 and short <= height and long <= config.tiles["LENGTH"]
    return config if fits and entries * config.count("WIDTH", long) <= card(device).multiprocessors else None


def sylvester_on_chip(dtype: torch.dtype, size: int, device: torch.device) -> Config | None:
    if dtype == torch.float64 and NARROW < size <= 32 and not card(device).wide_tensor_cores:
        return _PLAIN_SYLVESTER
    return _on_chip(size, 64 if dtype == torch.float32 else 32)


def sylvester(dtype: torch.dtype, size: int) -> Config:
    """Small tiles while they are needed to fill the card; the large ones would spill without wide loads."""
    return _PRODUCT if dtype == torch.float32 and size > 256 and size % VECTOR == 0 else _SYLVESTER


def covariance(d: int, device: torch.device) -> Config:
    if d <= NARROW:
        return _NARROW_COVARIANCE
    return _COVARIANCE if card(device).wide_tensor_cores else _PLAIN_COVARIANCE


def solve(d: int, device: torch.device) -> Config:
    if d <= NARROW:
        return _NARROW_SOLVE
    return _SOLVE if card(device).wide_tensor_cores else _PLAIN_SOLVE


def feature_product(d: int) -> Config:
    return _NARROW_FEATURE_PRODUCT if d <= NARROW else _FEATURE_PRODUCT


def panel(size: int) -> Config:
    return _TINY_PANEL if size <= TINY else _PANEL


def overlap(dtype: torch.dtype, elements: int) -> Config:
    return _OVERLAP if elements > TINY * TINY and dtype == torch.float32 else _TINY_OVERLAP


def alignment(config: Config, *sizes: int) -> int:
    """ALIGN for a kernel's sizes. Only large float32 problems have a build with 16-byte loads."""
    return VECTOR if config in VECTORISED and not any(size % VECTOR for size in sizes) else 1


def split(length: int, tiles: int, device: torch.device) -> tuple[int, int]:
    """The number of parts of a reduction, and their length, so that `tiles` results fill the card twice."""
    wanted = max(2 * card(device).multiprocessors // tiles, 1)
    share = -(-length // (wanted * LEAST_SHARE)) * LEAST_SHARE
    share = min(share, LONGEST_SHARE)
    return -(-length // share), share


def _on_chip(size: int, largest: int) -> Config | None:
    return _ON_CHIP[max(1 << (size - 1).bit_length(), 16)] if size <= largest else None
