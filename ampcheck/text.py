"""Numbers and lists of names, written as every message writes them."""

from decimal import Decimal


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def significant(value: float) -> str:
    """To three significant digits, and never with an exponent: 12,300 or 0.450."""
    rounded = Decimal(f"{value:.2e}")
    return f"{rounded:,f}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"


def listed(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
