"""A type checker for jaxtyping's import hook, which checks the shapes and dtypes of arrays.

It leaves every other annotation alone, so that bad input still reaches jaxslide's own errors. It
takes any array for any other, since jitted functions are also given NumPy arrays and bare shapes.
"""

import functools
import inspect
import types
import typing

import jaxtyping


def check_shapes(function):
    if function.__name__ == "__init__":  # JAX rebuilds pytrees around sliced and stacked leaves
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            _check(value, signature.parameters[name].annotation)
        result = function(*arguments, **keywords)
        _check(result, signature.return_annotation)
        return result

    return checked


def _check(value, annotation):
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple and isinstance(value, tuple) and ... not in parts:
        for item, part in zip(value, parts, strict=True):
            _check(item, part)
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        choices = parts if origin in (typing.Union, types.UnionType) else [annotation]
        arrays = [_for_any_array(each) for each in choices if _is_array_annotation(each)]
        if arrays and not any(isinstance(value, each) for each in arrays):
            raise TypeError(f"{value.dtype}{list(value.shape)} is not {annotation}")


def _is_array_annotation(annotation):
    return inspect.isclass(annotation) and issubclass(annotation, jaxtyping.AbstractArray)


@functools.cache
def _for_any_array(annotation):
    return annotation.dtype[typing.Any, annotation.dim_str]
