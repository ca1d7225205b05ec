"""Turn a failure inside someone's extension into a message about their code."""

import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import numpyro
from jax import errors

_NEEDS_A_NUMBER = errors.ConcretizationTypeError, errors.TracerIntegerConversionError
_ADVICE: dict[type[Exception] | tuple[type[Exception], ...], str] = {
    errors.TracerBoolConversionError: "branches in Python on an array whose value is unknown while "
    "compiling; use jnp.where",
    errors.TracerArrayConversionError: "passes a JAX array to NumPy, or indexes a NumPy array with "
    "one; use jax.numpy",
    errors.NonConcreteBooleanIndexError: "selects with a boolean mask, which changes an array's "
    "shape; use jnp.where",
    _NEEDS_A_NUMBER: "needs a Python number where it has an array (int(), float(), range() or a "
    "list index); keep it as a jax.numpy array",
}
_OURS = f"{Path(__file__).parents[1]}{os.sep}"
_FOUNDATIONS = (
    _OURS,
    f"{Path(str(jax.__file__)).parent}{os.sep}",
    f"{Path(str(numpyro.__file__)).parent}{os.sep}",
)
# Python names the file of a built-in module like "<frozen runpy>".
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<f")


class HealthWarning(UserWarning):
    """A warning that a fit went wrong, or that the data cannot support a result.

    The result records the same fact, as in a run's `failed_fits` or a replay's `reliable`. To stop
    at the first one, call `warnings.simplefilter("error", pb.HealthWarning)`.
    """


def is_foundation(filename: str) -> bool:
    """Whether the file is of this package, JAX or NumPyro, whose functions read no user's data."""
    return filename.startswith(_FOUNDATIONS)


def _place(frames: traceback.StackSummary) -> str:
    """The last line of a loose script; or else of any package but the foundations."""
    others = [frame for frame in frames if not is_foundation(frame.filename)]
    loose = [frame for frame in others if not frame.filename.startswith(_INSTALLED)]
    packaged = [frame for frame in others if "-packages" in frame.filename]
    if not (theirs := loose or packaged):
        return ""
    return f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})"


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Raise any failure as a ValueError about `subject`, with the user's line that caused it."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, ValueError) and frames[-1].filename.startswith(_OURS):
            raise
        first_line = str(error).strip().partition("\n")[0]
        failed = f"failed with {type(error).__name__}: {first_line}"
        advice = next((text for kind, text in _ADVICE.items() if isinstance(error, kind)), failed)
        raise ValueError(f"{subject} {advice}{_place(frames)}") from error
