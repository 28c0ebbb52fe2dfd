"""Floors: the relative errors that always pass, without the need for a control run.

An error above its floor may still be allowed by the controls, so a floor that is too low only costs
time. Each floor is a fraction of the FP32 value. Epsilon is 2**-10 for float16 and TF32, and 2**-7
for bfloat16.
"""

from ampcheck.hardware.modes import Mode

BIAS = 0.03
"""The floor for an error with the same sign at every step. bfloat16 rounds a value by 0.4%."""
SPREAD = 0.1
"""The floor for the error of values that are copied to the host, as a share of how much they vary.

Rounding that removes no offset stays below 1% of that.
"""
NOISE = 0.2
"""The floor for a value that does not affect training, and for the distance that state moves.

Rounding changes the direction of the weights' path but hardly its length. A wrong step size does
change the length.
"""
HALF_LOST = 0.5
"""The floor for losing most of a gradient, of one weight's movement, or of an output's variation.

It is also the floor for yes-or-no tests, whose error is 0 or 1.
"""


def single_op_rtol(mode: Mode) -> float:
    """Returns the error above which one op's result no longer agrees with FP32."""
    return 4 * mode.epsilon


def aggregate_rtol(mode: Mode) -> float:
    """Returns the floor for the loss or the whole gradient: the rounding of a few layers."""
    return 8 * mode.epsilon


def per_tensor_rtol(mode: Mode) -> float:
    """Returns the floor for the worst of many parameters, buffers or examples.

    The worst one has a larger error than all of them together.
    """
    return 2 * aggregate_rtol(mode)


def sign_flip_rtol(mode: Mode) -> float:
    """Returns the floor for the weights' path, and so the margin within which a choice is a tie.

    Rounding flips a fraction of about epsilon of all ReLUs, and of the signs in Adam's updates.
    That changes a gradient or a path by the square root of that fraction.
    """
    return 2 * mode.epsilon**0.5
