"""Keeps torch.compile out of functions that it cannot trace."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function always run eagerly, like `torch.compiler.disable` but importing nothing."""

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        torch = sys.modules.get("torch")
        if torch and torch.compiler.is_compiling():
            return cast(Result, torch.compiler.disable(function)(*arguments, **options))
        return function(*arguments, **options)

    return call
