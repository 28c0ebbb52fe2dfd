"""The errors that pass without a control run. An error above its floor may still be allowed.

A floor that is too low costs only time, since the controls then raise the limit. Each is a share
of FP32's value. Epsilon is 2**-10 for float16 and TF32, and 2**-7 for bfloat16.
"""

from ampcheck.hardware.modes import Mode

BIAS = 0.03
"""For an error that has the same direction at every step. bfloat16 rounds a value by 0.4%."""
NOISE = 0.2
"""For a value that trains nothing, and for the distance that the state moves.

Rounding turns the weights' path but hardly shortens it, as a wrong step size does.
"""
MOST = 0.5
"""For a loss of most of something: of a gradient, of one weight's movement, or of the variation of
an output. It is also the floor of a yes-or-no question, whose error is 0 or 1."""


def of_a_whole(mode: Mode) -> float:
    """For the loss or the whole gradient: what the roundings of a few layers add up to."""
    return 8 * mode.epsilon


def of_the_worst(mode: Mode) -> float:
    """For the worst of many parameters, buffers or examples, which is further off than all."""
    return 2 * of_a_whole(mode)


def of_flipped_signs(mode: Mode) -> float:
    """For the path of the weights, and for the error from which one line is suspected.

    Rounding flips a share of about epsilon of all ReLUs and of Adam's signs. That moves a gradient
    or a path by the square root of the share.
    """
    return 2 * mode.epsilon**0.5
