"""Matching the keys that the user typed to the options that exist."""

import difflib

from launcher.errors import suggest
from launcher.spec.job import Job
from launcher.spec.options.fields import Section
from launcher.spec.parse.document import KeyPath, Problem, Text, Tree, add_once

# The class of each section of a job, by its key.
SECTIONS: dict[str, type[Section]] = {
    name: type(field.default) for name, field in Job.model_fields.items() if isinstance(field.default, Section)
}
# The dotted key of every option in a section, such as `train.epochs`.
DOTTED_KEYS = [f"{section}.{name}" for section, model in SECTIONS.items() for name in model.model_fields]
# Other tools' names for launcher's options, where the spelling is too different for a suggestion to find them.
NAMES_IN_OTHER_TOOLS = {
    "gpus": "resources.gpus_per_node",
    "cpus_per_task": "resources.cpus_per_rank",
    "mem": "resources.memory_per_node",
    "memory": "resources.memory_per_node",
    "ntasks_per_node": "resources.ranks_per_node",
    "learning_rate": "optimizer.lr",
    "nesterov": "optimizer.name: nesterov",
    "opt_level": "train.precision",
    "sync_bn": "model.sync_batch_norm",
    "smoothing": "train.label_smoothing",
    "colour_jitter": "augment.color_jitter",
    "clip_grad": "optimizer.clip_norm",
    "num_workers": "data.workers",
    "pretrained": "model.weights: pretrained",
}


def normalise_keys(tree: dict[Text, Tree], problems: list[Problem], path: KeyPath = ()) -> dict[Text, Tree]:
    """Return `tree` with its keys in lower case. Unknown keys are dropped, and reported in `problems`.

    `path` is empty for a whole job, or holds the name of the section that `tree` is.
    """
    options = list(SECTIONS[str(path[0])].model_fields) if path else ["extends", *Job.model_fields]
    known: dict[Text, Tree] = {}
    for spelling, value in tree.items():
        key = Text(spelling.lower(), spelling.origin)
        if key not in options:
            hint = _suggest_key(key, options, path)
            problems.append(Problem(key.origin, (*path, spelling), f"is not an option. {hint}"))
            continue
        if not path and key in SECTIONS and isinstance(value, dict):
            value = normalise_keys(value, problems, (key,))
        add_once(known, key, value, path, problems)
    return known


def _suggest_key(key: str, options: list[str], path: KeyPath) -> str:
    """Return a sentence that suggests what the unknown `key` may mean, given the `options` that exist at `path`."""
    if ":" in key:
        return "Put a space after the colon."
    if key in DOTTED_KEYS:
        return "In a file, nest it: {}: {{{}: ...}}.".format(*key.split("."))
    word = key.replace("-", "_")
    elsewhere = [name for name in [*Job.model_fields, *DOTTED_KEYS] if name.rpartition(".")[2] == word]
    if word not in options and (match := NAMES_IN_OTHER_TOOLS.get(word) or " or ".join(elsewhere)):
        return f"Did you mean {match}?"
    if path == ("slurm",) and not difflib.get_close_matches(word, options):
        return f"Any other sbatch option goes under slurm.options: {{{key}: ...}}."
    return suggest(word, options)
