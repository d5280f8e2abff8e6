"""An import hook that checks the arrays of each call against their jaxtyping annotations.

It leaves every other annotation alone, so that bad input still reaches jaxslide's own errors. It
takes any array for any other, since jitted functions are also given NumPy arrays and bare shapes.
jaxtyping's own hook wraps every function, which makes the host's code several times slower.
"""

import ast
import functools
import inspect
import sys
import types
import typing
from importlib.machinery import PathFinder, SourceFileLoader

import jaxtyping


def check_package(package):
    class Finder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            if name.startswith(f"{package}.") and (spec := PathFinder.find_spec(name, path)):
                spec.loader = _Loader(name, spec.origin)
                return spec

    sys.meta_path.insert(0, Finder)


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        tree = ast.parse(self.get_source(self.name))
        for node in ast.walk(tree):
            # JAX rebuilds pytrees around sliced and stacked leaves, so `__init__` is left out.
            if isinstance(node, ast.FunctionDef) and node.name != "__init__":
                decorator = ast.Name("__checked__", ast.Load())
                node.decorator_list.append(ast.copy_location(decorator, node))
        module.__checked__ = _checked
        exec(compile(tree, self.path, "exec"), vars(module))


def _checked(function):
    annotations = {
        name: hint for name, hint in function.__annotations__.items() if _has_array(hint)
    }
    if not annotations:
        return function
    signature = inspect.signature(function)

    def check(values):
        for name, value in values.items():
            if name in annotations and not _fits(value, annotations[name]):
                raise TypeError(f"{function.__qualname__}: {name} is not {annotations[name]}")

    @functools.wraps(function)
    def checked(*arguments, **keywords):
        with jaxtyping.jaxtyped("context"):  # in which an axis has one size
            check(signature.bind(*arguments, **keywords).arguments)
            result = function(*arguments, **keywords)
            check({"return": result})
        return result

    return checked


def _fits(value, annotation):
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple and isinstance(value, tuple) and ... not in parts:
        return all(_fits(item, part) for item, part in zip(value, parts, strict=True))
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return True
    choices = parts if origin in (typing.Union, types.UnionType) else [annotation]
    arrays = [_for_any_array(each) for each in choices if _is_array(each)]
    return not arrays or any(isinstance(value, each) for each in arrays)


def _is_array(annotation):
    return inspect.isclass(annotation) and issubclass(annotation, jaxtyping.AbstractArray)


def _has_array(annotation):
    return _is_array(annotation) or any(map(_has_array, typing.get_args(annotation)))


@functools.cache
def _for_any_array(annotation):
    return annotation.dtype[typing.Any, annotation.dim_str]
