"""Records which calls `convlib.scipy.enable` gives to convlib."""

from contextlib import contextmanager
from unittest.mock import patch

from convlib._scipy import costs
from convlib._scipy.dispatch import Dispatcher


@contextmanager
def record_convlib_calls(function_names, accepts_small_calls=False):
    """Appends the function's name to `function_names` for each call that convlib computes."""
    run = Dispatcher.run

    def run_and_record(dispatcher, **arguments):
        result = run(dispatcher, **arguments)
        if result is not None:
            function_names.append(dispatcher.name)
        return result

    min_time = 1e-9 if accepts_small_calls else costs.MIN_SCIPY_NANOSECONDS
    with (
        patch.object(Dispatcher, "run", run_and_record),
        patch.object(costs, "MIN_SCIPY_NANOSECONDS", min_time),
    ):
        yield function_names
