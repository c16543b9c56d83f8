import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from driving import PROJECT

from launcher import RequestError, load_job
from launcher.spec.parse.dump import dump_job

DATA = "data: {root: generated}\n"


def load(text, *overrides):
    Path("job.yaml").write_text(text)
    return load_job("job.yaml", overrides)


def refusal(text, *overrides):
    """Return the message with which `load` refuses the job."""
    with pytest.raises(RequestError) as caught:
        load(text, *overrides)
    return str(caught.value)


def test_scalars_are_read_as_the_type_of_their_field():
    job = load(
        DATA + "name: no\nresources: {time: 12:00:00}\noptimizer: {weight_decay: 1e-4}\ntrain: {seed: 010}\n"
        "env: {A: 010, B: off, C: 1.10}\nslurm: {account: 0123}\n"
        "model: {args: {rate: 1e-4, depth: 3, bias: false, code: 010, mode: no, text: '5'}}"
    )
    assert (job.name, job.resources.time, job.optimizer.weight_decay, job.train.seed) == ("no", 720, 1e-4, 10)
    assert (job.env, job.slurm.account) == ({"A": "010", "B": "off", "C": "1.10"}, "0123")
    assert job.model.args == {"rate": 1e-4, "depth": 3, "bias": False, "code": "010", "mode": "no", "text": "5"}


def test_every_mistake_is_reported_at_once_with_its_line_and_remedy():
    lines = refusal(
        "resources:\n  gpu_per_node: 8\n  time: 12:00\n  nodes: 4\ndata:\n  root: ${NOT_SET}\n"
        "train:\n  epochs: ten\n  batch_size: 2\n  precision: bf61\nname: a\nname: b\nepochs: 3\n",
        "optimizer.lr=-1",
    ).splitlines()
    assert lines[0] == "job.yaml:2: resources.gpu_per_node is not an option. Did you mean gpus_per_node?"
    expected = [
        ("job.yaml:3: resources.time", "12:00:00 for hours, or 00:12:00 for minutes"),
        ("job.yaml:6: data.root", "NOT_SET"),
        ("job.yaml:8: train.epochs", "whole number"),
        ("job.yaml:9: train.batch_size", "4"),
        ("job.yaml:10: train.precision", "Did you mean bf16?"),
        ("job.yaml:12: name", "first at job.yaml:11"),
        ("job.yaml:13: epochs", "train.epochs"),
        ("optimizer.lr=-1: optimizer.lr", "at least 0"),
    ]
    for line, (where, remedy) in zip(lines[1:], expected, strict=True):
        assert line.startswith(where) and remedy in line


def test_later_layers_win_mappings_merge_lists_replace_and_null_clears():
    Path("base.yaml").write_text(
        DATA + "env: {A: a, B: b}\nsetup: [x, y]\ntrain: {epochs: 5, seed: 3, batch_size: 8}\nslurm: {partition: p}"
    )
    job = load(
        "extends: base.yaml\nenv: {B: null, C: c}\nsetup: [z]\ntrain: {epochs: 6}\nslurm: null",
        *("train.seed=null", "checkpoint.every=null", "schedule.milestones=[1,2]", "env.D=0,1"),
    )
    assert (job.env, job.setup, job.slurm.partition) == ({"A": "a", "C": "c", "D": "0,1"}, ["z"], None)
    assert (job.train.epochs, job.train.seed, job.train.batch_size) == (6, 0, 8)
    assert (job.checkpoint.every, job.schedule.milestones) == (None, [1, 2])


def test_a_path_is_relative_to_whatever_gives_it(tmp_path):
    Path("site").mkdir()
    Path("site/base.yaml").write_text("data: {root: photos}\nruns_dir: ../out")
    job = load("extends: site/base.yaml\nmodel: {weights: w.safetensors}", "data.classes=site/names.txt")
    paths = (job.data.root, job.runs_dir, job.model.weights, job.data.classes)
    assert paths == tuple(str(tmp_path / name) for name in ("site/photos", "out", "w.safetensors", "site/names.txt"))


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("${SET}/x", "a ${EMPTY} b/x"),
        ("${UNSET:-other}", "other"),
        ("${EMPTY:-other}", "other"),
        ("${UNSET:-${params.lr}}!", "1e-4!"),
        ("${params.lr:-${UNSET}}", "1e-4"),
        ("$${SET}", "${SET}"),
        ("$SET $$ $(date) ${1} $", "$SET $$ $(date) ${1} $"),
    ],
)
def test_variables_expand_once_and_other_dollars_are_text(text, expanded, monkeypatch):
    monkeypatch.setenv("SET", "a ${EMPTY} b")
    monkeypatch.setenv("EMPTY", "")
    job = load(f"command: [echo, '{text}']\nparams: {{lr: 3}}\nsetup: ['{text}']", "params.lr=1e-4")
    assert (job.command, job.setup) == (["echo", expanded], [text])


def test_a_variable_that_is_overridden_need_not_be_set():
    assert load("data:\n  root: ${NOT_SET}", "data.root=generated").data.root == "generated"


def test_a_command_string_is_split_before_variables_fill_it(monkeypatch):
    monkeypatch.setenv("NOTE", "it's two words")
    assert load("command: run --a ${NOTE} 'b c' ${NO:-d e}").command == ["run", "--a", "it's two words", "b c", "d e"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("---\n\n" + text.replace("\n", "  \n\n") + "---\n").encode(),
        lambda text: text.replace("train", "Train").replace("adamw", "AdamW").replace("4h", "4H").encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_job(encode):
    text = DATA + "train:\n  epochs: 3\noptimizer:\n  name: adamw\nresources:\n  time: 4h\n"
    clean = load(text)
    Path("job.yaml").write_bytes(encode(text))
    assert load_job("job.yaml") == clean


def test_a_mistyped_param_is_refused():
    assert "Did you mean lr?" in refusal("command: [x, '${params.lr}']\nparams: {lr: 1}", "params.lrr=2")


def test_anchors_and_merge_keys_work():
    assert load("command: [x]\nparams: &p {A: a, B: b}\nenv: {<<: *p, B: c}").env == {"A": "a", "B": "c"}


# Two short files that would expand to billions of values, through YAML aliases and through params.
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))
PARAMS_BOMB = "command: [x]\nparams:\n  p0: x\n" + "".join(
    f"  p{n + 1}: {f'${{params.p{n}}}' * 9}\n" for n in range(20)
)
# The text of each wrong job file, by a pattern that its error message must match.
REFUSED = {
    "is missing": "",
    "a mapping": "- a",
    "job.yaml:2: not valid YAML.*spaces, not tabs": "train:\n\tepochs: 3",
    "needs quotes": "data: {root: ${X}}",
    "circle": "extends: job.yaml",
    "job.yaml:1: extends jbo.yaml: No such file.*job.yaml": "extends: jbo.yaml",
    "second document": "name: a\n---\nname: b",
    "nested 32 deep": "a: " + "[" * 5000,
    "20000 values": ALIAS_BOMB,
    "too much": PARAMS_BOMB,
    "256 KB": "#" * 300_000,
    "refers to itself": "command: [x]\nparams: {a: '${params.a}'}",
    "Did you mean params.lr": "command: [x, '${params.rl}']\nparams: {lr: 1}",
    "no shell runs it": "command: prepare && train",
    "built-in trainer": DATA + "command: [x]",
    "Set resources.nodes instead": DATA + "slurm: {options: {nodes: 2}}",
    "under slurm.options": DATA + "slurm: {qos: high}",
    "cannot go with": DATA + "slurm: {options: {mem-per-cpu: 1G}}\nresources: {memory_per_node: 1G}",
    "no rank would use": DATA + "slurm: {options: {gres: 'gpu:2'}}",
    "pyxis works only": DATA + "container: {runtime: pyxis}\nlaunch: {via: mpirun}",
    "meet through MPI": DATA + "backend: horovod\nlaunch: {mpi: none}",
    "docker cannot run": DATA + "container: {runtime: docker, image: a.sif}",
    "one line": DATA + 'name: "a\\n#SBATCH --nodes=99"',
    "needs a number and a unit": DATA + "checkpoint: {every: 15}",
    "finite": DATA + "optimizer: {lr: nan}",
    "has the tag": DATA + "name: !!python/name:os.system x",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_file_is_refused_with_its_cause(message):
    with pytest.raises(RequestError, match=message):
        load(REFUSED[message])


def test_any_mangled_job_loads_or_is_refused_but_never_crashes():
    rng = random.Random(0)
    clean = dump_job(load(DATA + "env: {A: b}\nsetup: [x]"))
    pieces = [
        "[",
        "]",
        "{}",
        "[]",
        ": ",
        "null",
        "${",
        "${A}",
        "*a",
        "&a ",
        "- ",
        "\n",
        "'",
        "-1",
        "[a]",
        "{a: [b]}",
        "é",
    ]
    refused = 0
    for _ in range(300):
        lines = clean.splitlines()
        for index in rng.sample(range(len(lines)), 2):
            kept = rng.choice([lines[index].partition(":")[0] + ": ", lines[index][: rng.randrange(30)]])
            lines[index] = kept + rng.choice(pieces)
        try:
            load("\n".join(lines))
        except RequestError as error:
            refused += str(error).startswith("job.yaml")
    assert refused > 200


def test_the_stored_job_loads_as_the_same_job_whatever_its_text():
    rng = random.Random(1)
    pieces = [
        "$",
        "${",
        "{",
        "}",
        "HOME",
        " ",
        "'",
        '"',
        "\\",
        "\n",
        "#",
        ": ",
        "1e-4",
        "null",
        "tRue",
        "010",
        "é",
        "~",
    ]
    base = load("command: [x]\nresources: {time: 1-02:03, memory_per_node: 1.5G}")
    for _ in range(200):
        a, b = ("".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(2))
        job = base.changed(command=["x", a], env={"A": b}, setup=[a], params={"p": a, "q": [b, 1e-7, 3, True]})
        assert load(dump_job(job)).model_dump() == job.model_dump()


def test_a_changed_job_is_checked_as_a_job_file_is():
    job = load("data: {root: generated}\ntrain: {batch_size: 4}")
    with pytest.raises(RequestError, match=r"train.epochs is 0, but must be at least 1"):
        job.changed(train={"epochs": 0})
    with pytest.raises(RequestError, match=r"train.batch_size is 4 over all ranks"):
        job.changed(resources={"nodes": 5})


def test_a_changed_job_gains_only_the_keys_that_were_changed():
    job = load("command: [x]\nresources: {time: 2h, memory_per_node: 1G}")
    changed = job.changed(resources={"time": 10, "memory_per_node": 512}, launch={"hang_timeout": 1.5})
    assert yaml.safe_load(dump_job(changed, defaults=False)) == yaml.safe_load(dump_job(job, defaults=False)) | {
        "resources": {"time": "10m", "memory_per_node": "512M"},
        "launch": {"hang_timeout": "1.5s"},
    }


@pytest.mark.parametrize("file", sorted((PROJECT / "jobs").glob("*.yaml")), ids=lambda file: file.stem)
def test_changing_nothing_leaves_a_shipped_job_as_it_is(file, monkeypatch):
    for name in re.findall(r"\$\{([A-Z_]+)", "".join(path.read_text() for path in file.parent.glob("*.yaml"))):
        monkeypatch.setenv(name, "/data")
    job = load_job(file)
    assert job.changed() == job and dump_job(job.changed(), defaults=False) == dump_job(job, defaults=False)


def test_the_reference_page_is_current():
    generated = subprocess.check_output([sys.executable, PROJECT / "tools/job_reference.py"], text=True, cwd=PROJECT)
    assert (PROJECT / "docs/job-reference.md").read_text() == generated, "run `make docs`"
