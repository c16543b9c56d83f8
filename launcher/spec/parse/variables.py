"""`${VAR}`, `${VAR:-default}` and `${params.name}`."""

import re
import shlex
from collections.abc import Callable, Mapping

from launcher.errors import suggest
from launcher.spec.parse.document import MAX_BYTES, MAX_DEPTH, KeyPath, Problem, Text, Tree

REFERENCE = re.compile(r"\$\$\{|\$\{(?P<name>params(?:\.[\w-]+)+|[A-Za-z_]\w*)(?P<end>\}|:-)")
SHELL_OPERATORS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>", "2>&1", "&>"}


class _UnsetVariableError(ValueError):
    pass


def escape(text: str) -> str:
    """The text that expands to `text`."""
    return text.replace("${", "$${")


def substitute(text: str, value_of: Callable[[str, str | None], str]) -> str:
    """Replace each reference by `value_of(name, default)`, whose result is not read again."""
    pieces, position = [], 0
    while match := REFERENCE.search(text, position):
        pieces.append(text[position : match.start()])
        position = match.end()
        if match["name"] is None:
            pieces.append("${")
        elif match["end"] == "}":
            pieces.append(value_of(match["name"], None))
        else:
            end = _closing_brace(text, position)
            pieces.append(value_of(match["name"], text[position:end]))
            position = end + 1
    return "".join(pieces) + text[position:]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for index in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if depth == 0:
            return index
    raise ValueError("has a ${ that is never closed. Add the }, or write $${ for a plain ${.")


def expand(job: dict[Text, Tree], environment: Mapping[str, str], problems: list[Problem]) -> dict[Text, Tree]:
    """Expand every value of a job but `setup` and `pass_env`, and split a `command` that is one string."""
    expansion = _Expansion(job, environment, problems)
    return {key: value if key in ("setup", "pass_env") else expansion.tree(value, (key,)) for key, value in job.items()}


class _Expansion:
    def __init__(self, job: Mapping[Text, Tree], environment: Mapping[str, str], problems: list[Problem]) -> None:
        self.environment, self.problems = environment, problems
        self.params = dict(_scalars({key: job[key] for key in job if key == "params"}, ""))
        passed = next((job[key] for key in job if key == "pass_env"), None)
        self.secrets = passed if isinstance(passed, list) else [passed]
        self.budget = 4 * MAX_BYTES  # params that repeat each other grow exponentially

    def tree(self, tree: Tree, path: KeyPath) -> Tree:
        if isinstance(tree, dict):
            return {key: self.tree(value, (*path, key)) for key, value in tree.items()}
        if isinstance(tree, list):
            return [self.tree(item, (*path, index)) for index, item in enumerate(tree)]
        if tree is None:
            return None
        try:
            if path == ("command",):
                return [Text(word, tree.origin, quoted=True) for word in self.words(tree)]
            return Text(self.text(tree, 0), tree.origin, tree.quoted)
        except ValueError as error:
            self.problems.append(Problem(tree.origin, path, str(error), isinstance(error, _UnsetVariableError)))
            return tree

    def text(self, text: str, depth: int) -> str:
        self.budget -= len(text) + 16
        if depth > MAX_DEPTH or (depth and self.budget < 0):
            raise ValueError("refers to itself, or to too much. Write the value out.")
        return substitute(text, lambda name, default: self.value(name, default, depth + 1))

    def value(self, name: str, default: str | None, depth: int) -> str:
        if name in self.secrets:
            raise ValueError(f"would write {name} to the run, but pass_env has it. Read the variable in your program.")
        is_param = name.startswith("params.")
        if is_param:
            value = self.text(self.params[name], depth) if name in self.params else None
        else:
            value = self.environment.get(name)
        if not value and default is not None:
            return self.text(default, depth)
        if value is not None:
            return value
        if is_param:
            raise ValueError(
                f"uses ${{{name}}}, which is not a single value under params. {suggest(name, self.params)}".strip()
            )
        raise _UnsetVariableError(
            f"needs the variable {name}, which is not set. Set it ({name}=... before the command), "
            f"or give a default: ${{{name}:-...}}."
        )

    def words(self, line: str) -> list[str]:
        """Split as a shell would. A variable's value stays within one word, whatever it holds."""
        values: list[str] = []

        def stand_in(name: str, default: str | None) -> str:
            values.append(self.value(name, default, 1))
            return f"\0{len(values) - 1}\0"

        line = substitute(line, stand_in).replace("\\\n", "")
        try:
            words = shlex.split(line)
        except ValueError as error:
            raise ValueError(f"cannot be split into words: {str(error).lower()}. Write it as a list.") from None
        if found := SHELL_OPERATORS.intersection(words, line.split()):
            raise ValueError(f'holds {min(found)}, but no shell runs it. Write [bash, -c, "..."], or use a list.')
        return [re.sub(r"\0(\d+)\0", lambda match: values[int(match[1])], word) for word in words]


def _scalars(tree: Tree, prefix: str) -> list[tuple[str, str]]:
    if isinstance(tree, dict):
        return [pair for key, value in tree.items() for pair in _scalars(value, f"{prefix}{key}.")]
    return [(prefix[:-1], tree)] if isinstance(tree, Text) else []
