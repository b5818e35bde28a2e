"""Writes docs/api.md from the docstrings of `netvlad.__all__`: `python docs/make_api.py`.

Signatures come from the source text, so the page is the same on every Python version.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import netvlad

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

`python docs/make_api.py` writes this page from the docstrings. In shapes, B counts images, N an image's local
descriptors, D their channels and K words."""
LINE_LENGTH = 120


class Entry(NamedTuple):
    """A function, class, method or property on the page."""

    name: str  # such as "Model.embed"
    definition: Any  # the function or class
    doc: str  # empty if it has none


@cache
def syntax_tree(definition: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def is_ours(definition: Any) -> bool:
    return getattr(definition, "__module__", "").startswith("netvlad.")


def entry(name: str, definition: Any) -> Entry:
    """Only a docstring that stands in the source counts: a dataclass or a NamedTuple makes one up."""
    return Entry(name, definition, ast.get_docstring(syntax_tree(definition)) or "")


def function_of(member: Any) -> Any:
    """The plain function behind a method, a class method or a property."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, cached_property):
        member = member.func
    return inspect.unwrap(member)


def entries_of(name: str, definition: Any) -> list[Entry]:
    """A function, or a class with its public methods.

    A method that is inherited from a public class stands there, and so does an override with no docstring.
    """
    if not inspect.isclass(definition):
        return [entry(name, inspect.unwrap(definition))]
    members: dict[str, Entry] = {}
    for owner in reversed([cls for cls in definition.__mro__ if is_ours(cls)]):
        for key, member in vars(owner).items():
            function = function_of(member)
            if inspect.isfunction(function) and not key.startswith("_"):
                found = entry(f"{name}.{key}", function)
                if found.doc or key not in members:
                    members[key] = found
    public_bases = [base for base in definition.__mro__[1:] if base.__name__ in netvlad.__all__]
    inherited = {each.definition for base in public_bases for each in entries_of(base.__name__, base)}
    return [entry(name, definition), *(each for each in members.values() if each.definition not in inherited)]


def result_types(definition: Any) -> Iterator[type]:
    """The classes of this package that a function returns, or that indexing or iterating over a class gives."""
    tree, module = syntax_tree(definition), inspect.getmodule(definition)
    if inspect.isclass(definition):
        containers = [base.slice for base in tree.bases if isinstance(base, ast.Subscript)]
        methods = [node for node in tree.body if getattr(node, "name", None) in ("__getitem__", "__iter__")]
        annotations = [*containers, *(method.returns for method in methods)]
    else:
        annotations = [tree.returns]
    for name in re.findall(r"\w+", " ".join(map(ast.unparse, annotations))):
        home = imported_names(module).get(name, module.__name__)
        found = getattr(import_module(home), name, None) if home.startswith("netvlad.") else None
        if inspect.isclass(found) and is_ours(found):
            yield found


@cache
def imported_names(module: Any) -> dict[str, str]:
    """Where each name comes from. An import under TYPE_CHECKING is in the source, but not in the module."""
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.ImportFrom)]
    return {alias.name: node.module for node in imports for alias in node.names}


def sections() -> dict[str, list[list[Entry]]]:
    """By the title of each section, the entries of each function or class in it."""
    public = [entries_of(name, getattr(netvlad, name)) for name in netvlad.__all__]
    groups = list(public)
    for group in groups:  # which grows: a result's methods have results too
        for found in (cls for each in group for cls in result_types(each.definition)):
            if all(found is not listed[0].definition for listed in groups):
                groups.append(entries_of(found.__name__, found))
    return {
        "Functions": [group for group in public if not inspect.isclass(group[0].definition)],
        "Classes": [group for group in public if inspect.isclass(group[0].definition)],
        "What they return": sorted(groups[len(public) :], key=lambda group: group[0].name),
    }


def undocumented() -> list[str]:
    """The names on the page that have no docstring."""
    return [each.name for groups in sections().values() for group in groups for each in group if not each.doc]


def call(name: str, function: Any) -> str:
    """`name(arguments)` with their defaults, or a property's name alone; then what it returns."""
    tree = ast.parse(ast.unparse(syntax_tree(function))).body[0]  # a copy
    tree.args.args = [argument for argument in tree.args.args if argument.arg not in ("self", "cls")]
    for node in ast.walk(tree.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    is_property = any(ast.unparse(decorator).endswith("property") for decorator in tree.decorator_list)
    text = name if is_property else f"{name}({ast.unparse(tree.args)})"
    returned = ast.unparse(tree.returns).replace("'", "") if tree.returns else "None"
    return text if returned == "None" else f"{text} -> {returned}"


def declaration(name: str, definition: Any) -> str:
    """A function's call. For a class, its constructor's, or else its fields with their comments."""
    if not inspect.isclass(definition):
        return textwrap.fill(call(name, definition), LINE_LENGTH, subsequent_indent="    ")
    tree = syntax_tree(definition)
    if any(getattr(node, "name", None) == "__init__" for node in tree.body):
        return declaration(name, inspect.unwrap(definition.__init__))
    lines = textwrap.dedent(inspect.getsource(definition)).splitlines()
    fields = [node for node in tree.body if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_")]
    return "\n".join(line.strip() for node in fields for line in lines[node.lineno - 1 : node.end_lineno])


def render() -> str:
    """The page, as Markdown."""
    blocks = [HEAD]
    for title, groups in sections().items():
        blocks.append(f"## {title}")
        for (name, definition, doc), *members in groups:
            blocks.append(f"### {name}")
            if code := declaration(f"netvlad.{name}" if name in netvlad.__all__ else name, definition):
                blocks.append(f"```text\n{code}\n```")
            blocks.append(doc)
            for member in members:
                text = f"`{call(member.name.partition('.')[2], member.definition)}`\n{member.doc}"
                blocks.append("- " + textwrap.indent(text, "  ").strip())
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    if missing := undocumented():
        print("These have no docstring:", *missing, sep="\n  ")
