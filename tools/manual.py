"""MkDocs hooks that add the home page, from the README, and the reference, from docstrings.

The reference reads the imported package and not its source, since many functions and most methods
of `Tensor` are made at import. A public name without a docstring fails a strict build.
"""

import functools
import inspect
import logging
import pkgutil
import re
import textwrap
from pathlib import Path

from mkdocs.structure.files import File

log = logging.getLogger("mkdocs.hooks.manual")

README = Path(__file__).parent.parent / "README.md"

#: Each has a page in the reference.
MODULES = """
    nn nn.functional nn.init nn.utils nn.utils.parametrizations nn.utils.parametrize nn.utils.prune
    nn.utils.rnn optim optim.lr_scheduler optim.swa_utils amp
    autograd autograd.function autograd.functional cuda distributions distributions.constraints
    fabric flow func linalg profiler serialization static testing utils.checkpoint utils.data
    utils.tensorboard fft signal.windows special onnx
""".split()  # noqa: SIM905
#: What else belongs on the page of `treadle`: names that load late, and what `capture` returns.
EXTRAS = [
    "treadle:load",
    "treadle:save",
    "treadle.capturing.function:Captured",
    "treadle.capturing.step.result:StepResult",
    "treadle.capturing.step.training:CapturedStep",
]
PATHS = ["treadle", "treadle.Tensor", *(f"treadle.{name}" for name in MODULES)]


def on_config(config):
    config.nav.append({"Reference": [{path: f"reference/{path}.md"} for path in PATHS]})


def on_files(files, config):
    home = README.read_text().replace("](docs/", "](./")
    home = re.sub(r"\]\((?!\./|http|#)", "](../", home)
    files.append(File.generated(config, "index.md", content=home))
    for path in PATHS:
        page = "\n\n".join(_page(path))
        files.append(File.generated(config, f"reference/{path}.md", content=page))


def on_page_markdown(markdown, **_):
    """Links to the rest of the repository lead nowhere in the site, so only their text stays."""
    return re.sub(r"\[([^]]+)\]\(\.\./[^)]+\)", r"\1", markdown)


def _page(path):
    owner = pkgutil.resolve_name(path)
    yield f"# `{path}`"
    yield _prose(path, owner)
    if inspect.isclass(owner):
        for name, member in sorted(_members(owner).items()):
            yield from _entry("##", f"{path}.{name}", member, bound=True)
        return
    for name, value in sorted(_exports(owner).items(), key=lambda item: item[0].lower()):
        yield from _entry("##", f"{path}.{name}", value)
        if inspect.isclass(value) and f"{path}.{name}" not in PATHS:
            for member_name, member in _members(value).items():
                yield from _entry("###", f"{path}.{name}.{member_name}", member, bound=True)


def _exports(module):
    """The public names: `__all__`, or else all that come from the module or from below it."""
    if hasattr(module, "__all__"):
        names = module.__all__
    else:
        names = [n for n in dir(module) if _is_from(module.__name__, getattr(module, n))]
    found = {name: getattr(module, name) for name in names if not name.startswith("_")}
    if module.__name__ == "treadle":
        found |= {path.partition(":")[2]: pkgutil.resolve_name(path) for path in EXTRAS}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def _is_from(package, value):
    return f"{getattr(value, '__module__', None)}.".startswith(f"{package}.")


def _members(cls):
    """The methods and properties of `cls`, but for those that a base's entry already describes."""
    bases = [base for base in cls.__mro__[1:] if base in _documented()]
    found = {}
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if name.startswith("_") or not (callable(function) and _is_from("treadle", function)):
            continue
        inherited = [inspect.getattr_static(base, name) for base in bases if hasattr(base, name)]
        if not inherited or (member not in inherited and function.__doc__):
            found[name] = member
    return found


@functools.cache
def _documented():
    """The classes that have an entry."""
    modules = filter(inspect.ismodule, map(pkgutil.resolve_name, PATHS))
    return {x for module in modules for x in _exports(module).values() if inspect.isclass(x)}


def _entry(level, path, value, bound=False):
    name = path.rpartition(".")[2]
    yield f"{level} `{name}` {{ #{path} }}"
    bound = bound and not isinstance(value, staticmethod)
    value = getattr(value, "__func__", value)
    if inspect.isclass(value) or inspect.isroutine(value):
        yield f"```python\n{_call(name, value, bound)}\n```"
        yield _prose(path, value)
    elif isinstance(value, property):
        yield _prose(path, value)
    else:
        yield f"`{value!r}`"


def _call(name, function, bound):
    """The signature, without its annotations, which editors show and which would bury it here."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[bound:]
    except ValueError:  # an exception, whose constructor is in C
        return name
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    text = re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{plain}")
    return textwrap.fill(text, 80, subsequent_indent="    ")


def _prose(path, value):
    """The docstring as Markdown, in which the sections "Args:" and "Raises:" become lists."""
    text = inspect.cleandoc(value.__doc__ or "") or inspect.getdoc(value)
    if not text or (inspect.isclass(value) and not value.__doc__):
        log.warning("%s has no docstring.", path)
    prose, *sections = re.split(r"(?m)^(?=(?:Args|Raises):$)", text or "")
    lists = (re.sub(r"(?m)^    (\w+):", r"\n- `\1`:", section) for section in sections)
    return prose + "".join(lists)
