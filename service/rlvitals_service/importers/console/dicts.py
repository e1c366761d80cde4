"""The numbers in a printed Python dict, such as `{'loss': nan, 'lr': np.float64(1e-06)}`."""

import ast
import logging
import re
import warnings
from collections.abc import Iterator

from rlvitals_service.importers.numbers import NUMBER

_IS_NUMBER = re.compile(NUMBER, re.IGNORECASE).fullmatch
_WRAPPER = re.compile(r"tensor|array|(float|int|bool)\d*")
_MAX_DEPTH = 8

logger = logging.getLogger(__name__)


def parse(text: str) -> dict[str, float | str] | None:
    """The numbers and texts of the dict that `text` starts with, or None if it is not whole.

    Nothing in it is run. Nested names are joined with `/`.
    """
    try:
        # The parser warns of odd escapes and literals, which are the log's and not the user's code.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            node = ast.parse(text[: text.rfind("}") + 1], mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return dict(_items(node, "", _MAX_DEPTH)) if isinstance(node, ast.Dict) else None


def numbers(entries: dict[str, float | str]) -> dict[str, float]:
    return {name: value for name, value in entries.items() if isinstance(value, float)}


def warn_broken(where: str) -> None:
    logger.warning("%s is cut off or mixed with other output, and was left out.", where)


def _items(node: ast.Dict, prefix: str, depth: int) -> Iterator[tuple[str, float | str]]:
    for key, child in zip(node.keys, node.values, strict=True):
        if not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
            continue
        if isinstance(child, ast.Dict) and depth:
            yield from _items(child, f"{prefix}{key.value}/", depth - 1)
        elif (value := _value(child)) is not None:
            yield prefix + key.value, value


def _value(node: ast.expr) -> float | str | None:
    match node:
        case ast.Constant(bool()):
            return None
        case ast.Constant(int() | float() as number):
            return float(number) if number < 1e308 else float("inf")
        # Transformers 5 and SkyRL round their numbers, and print them in quotes.
        case ast.Constant(str() as text):
            return float(text) if _IS_NUMBER(text) else text
        case ast.Name(name) if _IS_NUMBER(name):
            return float(name)
        case ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name() as operand):
            return -value if isinstance(value := _value(operand), float) else None
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [argument]):
            return _value(argument) if _WRAPPER.fullmatch(name) else None
    return None
