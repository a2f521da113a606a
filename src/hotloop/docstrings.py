"""Reading the strings below a dataclass's fields, which Python itself discards, for `help()` and `--help`."""

import ast
import dataclasses
import inspect
import itertools
import textwrap
from typing import TypeVar

Class = TypeVar("Class", bound=type)

_HEADING = "\n\nArgs:\n"


def field_docs(kind: type) -> dict[str, str]:
    """The string below each field, or else the comment after it."""
    docs = {}
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        try:
            source = textwrap.dedent(inspect.getsource(base))
            body = getattr(ast.parse(source).body[0], "body", [])
        except (OSError, TypeError, SyntaxError):  # it was not made by a class statement in a file
            continue
        lines = source.encode().splitlines()  # the parser counts bytes
        for statement, following in itertools.zip_longest(body, body[1:]):
            match statement, following:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docs[name] = " ".join(text.split())
                case ast.AnnAssign(target=ast.Name(id=name), end_lineno=int(line), end_col_offset=end), _:
                    if comment := lines[line - 1][end:].decode().strip("#: "):
                        docs[name] = comment
    return docs


def description(kind: type) -> str:
    """A class's docstring, without its list of arguments."""
    if isinstance(own := vars(kind).get("__doc__"), _DocWithFields):
        return own.text  # reading __doc__ would parse the source for a list that is not wanted here
    doc = inspect.cleandoc(kind.__doc__ or "").partition(_HEADING)[0]
    return "" if doc.startswith(f"{kind.__name__}(") else doc  # a dataclass without one is given its signature


def explaining_fields(kind: Class) -> Class:
    """Have `help()` list a dataclass's fields, each with the string below it."""
    kind.__doc__ = _DocWithFields(description(kind))  # type: ignore[assignment]
    return kind


@dataclasses.dataclass
class _DocWithFields:
    """Is put together when it is read, since parsing the source would slow down every import."""

    text: str

    def __get__(self, instance: object, kind: type) -> str:
        docs = field_docs(kind)
        lines = [f"    {field.name}: {docs[field.name]}" for field in dataclasses.fields(kind) if field.name in docs]
        return self.text + _HEADING + "\n".join(lines) if lines else self.text
