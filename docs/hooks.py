"""What mkdocs does to the pages and the docstrings before it renders them."""

import inspect
import re
import typing
from pathlib import Path

import flax.linen as nn
import griffe
from flax import nnx
from mkdocs.exceptions import PluginError


def on_page_markdown(markdown, page, **_):
    """Turns a link into the repository into its path, as the site holds the docs alone."""

    def as_path(link):
        text, path = link.groups()
        if not (Path(__file__).parents[1] / path).exists():
            raise PluginError(f"{page.file.src_uri} links to {path}, which does not exist.")
        return f"`{path}`" if path.endswith(text.strip("`")) else f"{text} (`{path}`)"

    return re.sub(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)", as_path, markdown)


class Docstrings(griffe.Extension):
    def on_instance(self, obj, **_):
        """Markdown reads `>>>` as a quotation, except under the heading "Examples"."""
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_class_members(self, cls, **_):
        """Gives a layer its whole constructor, and leaves out attributes with nothing to say."""
        if "NamedTuple" in map(str, cls.bases):
            return
        for name, attribute in cls.attributes.items():
            if not attribute.docstring:
                cls.del_member(name)
        if cls.path.startswith(("jaxnorm._linen.", "jaxnorm._nnx.")):
            layer = griffe.dynamic_import(cls.path)
            if issubclass(layer, nn.Module | nnx.Module) and "__init__" in vars(layer):
                parameters = griffe.Parameters(*map(_describe, _arguments(layer)))
                cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _arguments(layer):
    """Linen makes its constructors at run time, and in NNX most defaults are a base class's."""
    inherited = {}
    for base in reversed(layer.__mro__):
        inherited |= inspect.signature(base.__init__).parameters
    for name, parameter in inspect.signature(layer.__init__).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            for keywords in typing.get_args(parameter.annotation):
                yield from (inherited[keyword] for keyword in keywords.__annotations__)
        elif name not in ("parent", "name"):
            yield parameter


def _describe(parameter):
    default = getattr(parameter.default, "__name__", repr(parameter.default))
    if parameter.default is parameter.empty:
        default = None
    elif "<" in getattr(parameter.default, "__qualname__", default):
        default = "..."  # A closure or a factory has no name that a user could write.
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    return griffe.Parameter(parameter.name, kind=kind, default=default)
