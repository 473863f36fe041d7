"""Recompiles a function of SciPy's with a prologue that offers each call to a `Dispatcher`.

The result is assigned to the function's `__code__`. The function object stays the same, so every
existing reference reaches the dispatcher, and its signature, docstring and pickle do not change.
SciPy's body runs in the same frame as before, so tracebacks and the `stacklevel` of warnings do not
change either.
"""

import ast
import inspect
from types import CodeType, FunctionType
from typing import Any

from .dispatch import Dispatcher

# The dispatcher replaces this constant in the compiled code, so SciPy's globals gain no name.
_PLACEHOLDER = "<convlib dispatcher>"
_TEMPLATE = """
if (convlib_result := {dispatcher!r}.run({arguments})) is not None:
    return convlib_result
with {dispatcher!r}:
    pass
"""


def compile_with_prologue(function: FunctionType, dispatcher: Dispatcher) -> CodeType:
    """Returns the new code of `function`, which must be defined at the top level of its module."""
    code = function.__code__
    definition: Any = ast.parse(inspect.getsource(code)).body[0]
    ast.increment_lineno(definition, code.co_firstlineno - 1)
    arguments = [
        f"**{name}" if parameter.kind is parameter.VAR_KEYWORD else f"{name}={name}"
        for name, parameter in inspect.signature(function).parameters.items()
    ]
    template: Any = ast.parse(
        _TEMPLATE.format(dispatcher=_PLACEHOLDER, arguments=", ".join(arguments))
    )
    for node in ast.walk(template):
        ast.copy_location(node, definition)
    template.body[-1].body, definition.body = definition.body, template.body
    module = compile(ast.Module([definition], []), code.co_filename, "exec")
    functions = {c.co_name: c for c in module.co_consts if isinstance(c, CodeType)}
    code = functions[definition.name]
    return code.replace(
        co_consts=tuple([dispatcher if c == _PLACEHOLDER else c for c in code.co_consts])
    )
