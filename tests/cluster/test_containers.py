import json
import re
from pathlib import Path

import pytest
from driving import (
    commit_all,
    eventually,
    largest_difference,
    processes_of,
    require,
    require_horovod,
    script_job,
    submit,
    weights,
    why,
)
from task_jobs import JOBS, job_of
from testbed import RESEARCHER_ID

TWO_NODES = "resources.nodes=2"
TEXT = "a,b 'c' \"d\" $HOME `id` $(id) \\n\n é=1 "
# It uses what torchrun gives, and nothing that is not Python's own.
PLAIN_SCRIPT = """
import importlib.util, socket
env, rank = os.environ, int(os.environ["RANK"])
address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
if rank == 0:
    heard = socket.create_server(("", address[1])).accept()[0].recv(9).decode()
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.1)
    peer.send(b"rank %d" % rank)
    heard = None
open(env["LAUNCHER_RUN_DIR"] + f"/from-{rank}", "w")
shm = os.statvfs("/dev/shm")
print(json.dumps({
    "heard": heard,
    "found": [name for name in ("torch", "pydantic", "shadow") if importlib.util.find_spec(name)],
    "env": [env.get(name) for name in ("TEXT", "FROM_SETUP", "FROM_IMAGE")],
    "files": [open("ignored.txt").read(), open("/extra/note.txt").read(), os.access("/extra", os.W_OK)],
    "shm": shm.f_blocks * shm.f_frsize >> 20,
}))
"""


def containers_on(cluster, runtime):
    nodes = ("node1", "node2") if runtime in ("docker", "podman") else ()
    return "".join(cluster.shell(runtime, "ps", "--all", "--quiet", host=node) for node in nodes)


@pytest.mark.parametrize(
    ("runtime", "where"),
    [("apptainer", "slurm"), ("docker", "slurm"), ("podman", "slurm"), ("singularity", "local"), ("docker", "local")],
)
def test_a_plain_script_runs_in_an_image_with_none_of_our_packages(runtime, where, cluster, inside, tmp_path):
    project = tmp_path / 'it\'s a, "project" $HOME'
    job = script_job(
        PLAIN_SCRIPT, project / "job.yaml", env={"TEXT": TEXT, "FROM_IMAGE": "job"}, setup=["export FROM_SETUP=1"]
    )
    (project / ".gitignore").write_text("ignored.txt")
    (project / "ignored.txt").write_text("linked")
    commit_all(project)
    for file in ("extra/note.txt", "home/.local/lib/python3.11/site-packages/shadow.py"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text("mounted")
    size = TWO_NODES if where == "slurm" else "resources.ranks_per_node=2"
    options = [
        *inside(runtime),
        size,
        f"launch.executor={where}",
        f"container.mounts=[{tmp_path}/extra:/extra:ro, {tmp_path}/home]",
    ]
    user_site = {"PYTHONUSERBASE": str(tmp_path / "home/.local")}
    run = cluster.submit(job, *options, "--wait", cwd=project, host="node1", env=user_site)
    logs = sorted((run / "logs").iterdir())  # Podman may add warnings of its own.
    first, second = (json.loads(re.search(r"(?m)^\{.*", log.read_text())[0]) for log in logs)
    assert first | {"heard": None} == second and first["heard"] == "rank 1"
    assert (first["found"], first["env"], first["files"]) == ([], [TEXT, "1", "job"], ["linked", "mounted", False])
    assert first["shm"] > 64 and (run / "from-1").stat().st_uid == RESEARCHER_ID


@pytest.mark.parametrize("runtime", ["apptainer", "docker"])
def test_a_template_trains_in_its_container(runtime, cluster, inside, ten_steps):
    ten_steps.check(cluster.sbatch(runtime, ten_steps.job, *inside(runtime, trainer=True)[1:], "data.workers=1"))


@pytest.mark.parametrize(
    ("runtime", "via"), [("apptainer", "mpirun"), ("apptainer", "srun"), ("docker", "srun"), ("podman", "mpirun")]
)
def test_horovod_trains_in_a_container(runtime, via, cluster, inside, ten_steps):
    require_horovod()
    options = [*inside(runtime, trainer=True), TWO_NODES, "backend=horovod", f"launch.via={via}"]
    ten_steps.check(cluster.submit(ten_steps.job, *options, "--wait"))


@pytest.mark.verify
@pytest.mark.parametrize("task", JOBS)
def test_each_task_trains_in_containers_on_two_nodes_as_it_does_here(task, cluster, inside):
    here = submit(job := job_of(task), "resources.ranks_per_node=2")
    run = cluster.submit(job, *inside("apptainer", trainer=True), TWO_NODES, "resources.ranks_per_node=1", "--wait")
    assert largest_difference(weights(run), weights(here)) < 1e-5 and len(list(run.glob("predictions/*.jpg"))) == 4


@pytest.mark.parametrize(("runtime", "flag"), [("apptainer", "--bind=/absent"), ("docker", "--device=/absent")])
def test_a_container_that_cannot_start_is_named_as_the_cause(runtime, flag, cluster, inside):
    run = cluster.submit(script_job(""), *inside(runtime), f"container.args=[{flag}]", "--wait", status=1)
    found = why(run, before=cluster.head)
    assert found["cause"] == "container" and "/absent" in found["evidence"]


def test_data_and_weights_are_mounted_without_asking(cluster, inside, ten_steps, photos, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (photos / "val").rename(tmp_path / "elsewhere/val")
    (tmp_path / "scratch").symlink_to("elsewhere")
    (photos / "val").symlink_to("../scratch/val")
    Path("classes.txt").write_text("\n".join(["ant", "bee", "cat", *"defghij"]))
    options = [*inside("docker", trainer=True), f"data.root={photos}", "data.classes=classes.txt"]
    line = cluster.launcher("eval", ten_steps.reference, *options, "--json", host="node1").stdout
    assert json.loads(line)["samples"] == 9


@pytest.mark.parametrize(
    ("runtime", "end"),
    [
        ("docker", "scancel"),
        ("docker", "failure"),
        ("podman", "scancel"),
        ("podman", "cancel"),
        ("apptainer", "failure"),
    ],
)
def test_no_container_outlives_its_job(runtime, end, cluster, inside):
    source = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
open("ready-" + os.environ["RANK"], "w")
while not (os.environ["RANK"] == "1" and os.path.exists("fail")):
    time.sleep(0.1)
sys.exit(3)
"""
    run = cluster.submit(script_job(source), *inside(runtime), TWO_NODES)
    eventually(lambda: Path("ready-0").exists() and Path("ready-1").exists())
    assert runtime == "apptainer" or containers_on(cluster, runtime)
    if end == "failure":
        Path("fail").touch()
    else:
        cluster.launcher("cancel", run) if end == "cancel" else cluster.shell("scancel", cluster.status(run)["job_id"])
    eventually(lambda: cluster.job_state(run) == ("FAILED" if end == "failure" else "CANCELLED"))
    eventually(lambda: not containers_on(cluster, runtime) and not processes_of(run), 30)


@pytest.mark.verify
def test_an_image_is_pulled_once_and_not_for_each_rank(cluster, engine_image, tmp_path):
    require("docker-registry", "apptainer")
    Path("registry.yml").write_text(
        json.dumps(
            {
                "version": "0.1",
                "storage": {"filesystem": {"rootdirectory": str(tmp_path / "blobs")}},
                "http": {"addr": ":5000"},
            }
        )
    )
    cluster.start("docker-registry", "serve", "registry.yml", host="head", log="registry.log")
    for words in (["tag", engine_image, "head:5000/bare:1"], ["push", "head:5000/bare:1"], ["rmi", "head:5000/bare:1"]):
        cluster.shell("docker", *words, host="node1")
    job = script_job("", resources={"nodes": 2, "ranks_per_node": 3}, container={"image": "docker://head:5000/bare:1"})
    env = {"APPTAINER_NO_HTTPS": "true", "APPTAINER_DISABLE_CACHE": "true"}

    def requests_after(*options):
        cluster.submit(job, *options, "--wait", env=env)
        return (cluster.folder / "registry.log").read_text().count('"GET /v2/bare/manifests/')

    by_docker = requests_after("container.runtime=docker")
    assert by_docker == 2  # one for each node
    assert requests_after() == requests_after() > by_docker
    missing = ["container.image=docker://head:5000/none:1", "--run-dir", "run"]
    assert "could not be pulled" in cluster.launcher("submit", job, *missing, env=env, status=2).stderr
    assert (
        "could not pull"
        in cluster.launcher(
            "submit", job, *missing, "container.runtime=docker", "--local", host="node1", status=2
        ).stderr
    )
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [("container.image=no.sif", "no.sif does not exist"), ("container.runtime=pyxis", "pyxis is not installed")],
)
def test_a_missing_image_or_runtime_is_refused_before_the_queue(override, message, cluster):
    require("apptainer")
    assert message in cluster.launcher("submit", script_job(""), override, status=2).stderr
    assert not Path("runs").exists()
