"""Formats numbers and lists of names, so that all messages write them the same way."""

from decimal import Decimal


def number(value: float) -> str:
    """Formats a value for a message, as in 2.31, 65,504 or 1e-08."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def significant(value: float) -> str:
    """Formats a value to three significant digits with no exponent, as in 12,300 or 0.450."""
    rounded = Decimal(f"{value:.2e}")
    return f"{rounded:,f}"


def percent(share: float) -> str:
    """Formats a fraction as a percentage, as in 25% or 0.39%."""
    return f"{Decimal(f'{share * 100:.2g}'):f}%" if share < 0.1 else f"{share:.0%}"


def shape_text(shape: tuple[int, ...]) -> str:
    """Formats a shape, as in 16 x 4,096."""
    return " x ".join(f"{length:,}" for length in shape)


def at_rates(rates: list[float]) -> str:
    """Formats the range of some learning rates, as in "at learning rates of 1e-06 to 3e-05"."""
    low, high = number(min(rates)), number(max(rates))
    return (
        f"at a learning rate of {low}" if low == high else f"at learning rates of {low} to {high}"
    )


def listed(names: list[str], most: int = 3) -> str:
    """Joins the first `most` names and counts the rest, as in "a, b, c and 2 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
