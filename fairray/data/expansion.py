"""The limit on what a compressed file may unpack to."""

from pathlib import Path

from fairray.errors import UserError

# Real tables shrink some tenfold in a compressed file.
MAX_EXPANSION, ALWAYS_UNPACKED_BYTES = 200, 64 * 2**20


def expansion_limit(path: Path) -> int:
    return max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * path.stat().st_size)


def check_expansion(path: Path, unpacked_bytes: int) -> None:
    """Refuse a compressed file before it fills the memory."""
    if unpacked_bytes > expansion_limit(path):
        raise UserError(
            f"{path} would unpack to {unpacked_bytes // 2**20:,} MB or more, over the limit of "
            f"{MAX_EXPANSION} times its size; save the table as plain CSV"
        )
