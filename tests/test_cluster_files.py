"""The files in cluster_configs, and the clusters that they start."""

import os
import subprocess
import sys
from importlib.metadata import distribution

import dask
import jsonschema
import numpy as np
import psutil
import pytest
import yaml
from helpers import ROOT, blobs, local_cluster, store

import dkcode
from dkcode.cli.options import make_parser
from dkcode.cluster.config import read_config
from dkcode.cluster.starting import batch_options

CONFIGS = ROOT / "cluster_configs"
ROWS = blobs()


def written(folder, text):
    (path := folder / "cluster.yaml").write_text(text)
    return path


def listeners(processes):
    return {
        connection.laddr.ip
        for process in processes
        if process.is_running()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


@pytest.mark.parametrize("name", ["laptop", "existing", "slurm", "pbs", "allocation"])
def test_shipped_files_are_valid_with_every_commented_key(name, tmp_path):
    lines = (CONFIGS / f"{name}.yaml").read_text().splitlines()
    assert read_config(CONFIGS / f"{name}.yaml").kind == name.replace("laptop", "local")
    offered = [line[2:] for line in lines if line.startswith("# ") and line.split()[1][-1] == ":"]
    given = [line for line in lines if not line.startswith("address")]
    assert read_config(written(tmp_path, "\n".join(given + offered))).kind


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: local\nworkres: 2", "'workres' is unknown.*Did you mean 'workers'"),
        ("kidn: local", "'kidn' is unknown"),
        ("kind: local\npreload: os", "'preload' is unknown"),
        ("kind: local\nqueue: a", "'queue' is unknown for kind: local"),
        ("kind: os.system", "kind must be one of"),
        ("kind: local\nmemory: lots", "memory must be a size"),
        ("kind: local\nworkers: {maximun: 2}", "workers must be"),
        ("kind: slurm\nworkers: 1\nthreads: 1", "needs the key 'memory'"),
        ("kind: slurm\nqueue: a; touch b", "queue must be one word"),
        ('kind: slurm\ndirectives: ["-x\\ntouch b"]', "each on one line"),
        ("kind: existing", "give one of address and scheduler_file"),
        ("kind: [", "not valid YAML"),
        ("!!python/object/apply:os.getcwd []", "key: value"),
    ],
)
def test_a_faulty_file_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_config(written(tmp_path, text))


@pytest.mark.slow
def test_the_laptop_cluster_listens_on_loopback_and_goes_away(tmp_path, capsys):
    text = (CONFIGS / "laptop.yaml").read_text().replace("8787", "0")
    path, me = store(tmp_path / "x", ROWS, chunks=(300, 5)), psutil.Process()
    with pytest.raises(ZeroDivisionError), dkcode.connect(written(tmp_path, text)) as client:
        pids = [*client.run(os.getpid).values()]
        assert listeners([me, *map(psutil.Process, pids)]) == {"127.0.0.1"}
        loss = dkcode.PCA(2).fit(path).loss_
        raise ZeroDivisionError
    assert loss == dkcode.PCA(2).fit(path).loss_
    assert "dashboard at http://127.0.0.1:" in capsys.readouterr().err
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_an_existing_scheduler_is_left_running(two_workers, tmp_path):
    two_workers.write_scheduler_file(tmp_path / "scheduler.json")
    for line in (
        f"address: {two_workers.scheduler.address}",
        f"scheduler_file: {tmp_path}/scheduler.json",
    ):
        with dkcode.connect(written(tmp_path, f"kind: existing\n{line}")) as client:
            assert len(client.nthreads()) == 2
    assert two_workers.submit(abs, -1).result() == 1
    late = written(tmp_path, f"kind: existing\nscheduler_file: {tmp_path}/none\nwait: 0.1s")
    with pytest.raises(TimeoutError, match="No scheduler wrote"), dkcode.connect(late):
        pass


def test_no_worker_arrives():

    with (
        local_cluster(0) as client,
        dask.config.set({"scheduler": client, "dkcode.worker-timeout": "0.1s"}),
        pytest.warns(UserWarning, match="no workers; waiting"),
        pytest.raises(TimeoutError, match="No worker arrived"),
    ):
        dkcode.PCA(2).fit(ROWS)


def test_a_worker_with_another_version_or_none(cluster):
    def install(version):
        import sys

        package = getattr(sys, "real_dkcode", None) or __import__("dkcode")
        sys.real_dkcode, sys.modules["dkcode"] = package, version and package
        package.__version__ = version

    one = [next(iter(cluster.nthreads()))]
    try:
        for version, message in (("0.0.1", r"has dkcode 0\.0\.1"), (None, "lacks dkcode")):
            cluster.run(install, version, workers=one)
            with pytest.raises(ImportError, match=message):
                dkcode.PCA(2).fit(ROWS)
    finally:
        cluster.run(install, dkcode.__version__, workers=one)


def test_the_text_of_a_pbs_job(tmp_path):
    code = f"""
from dask_jobqueue.pbs import PBSJob
from dkcode.cluster.config import read_config
from dkcode.cluster.starting import batch_options
options = batch_options(read_config({str(CONFIGS / "pbs.yaml")!r}), {str(tmp_path)!r})
print(PBSJob("tls://127.0.0.1:1", name="one", **options).job_script())
"""
    # In a process of its own, as importing dask-jobqueue changes what Ctrl-C does.
    script = subprocess.check_output([sys.executable, "-c", code], text=True)
    for part in (
        "#PBS -l select=1:ncpus=4:mem=7630MB",
        "#PBS -l walltime=01:00:00",
        "#PBS -V",
        "--nthreads 4",
        "--dashboard-address 127.0.0.1:0",
        f"--tls-key {tmp_path}/",
    ):
        assert part in script
    assert "PRIVATE KEY" not in script
    with pytest.raises(ValueError, match="may hold only"):
        batch_options(read_config(CONFIGS / "pbs.yaml"), "/a b")


def strict(schema):
    """The operator's schema lets misspelled keys through."""
    if isinstance(schema, dict):
        closed = (
            {"additionalProperties": False} if "properties" in schema and "type" in schema else {}
        )
        return {key: strict(value) for key, value in schema.items()} | closed
    return schema


@pytest.mark.slow
def test_the_kubernetes_job_meets_the_operators_schema():
    files = distribution("dask-kubernetes").files
    (found,) = [file for file in files if file.match("crds/daskjob.yaml")]
    schema = strict(
        yaml.safe_load(found.read_text())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    )
    job, policy = yaml.safe_load_all((CONFIGS / "daskjob.yaml").read_text())
    jsonschema.validate({"spec": job["spec"]}, schema)
    assert (
        policy["spec"]["podSelector"]["matchLabels"]["dask.org/cluster-name"]
        == job["metadata"]["name"]
    )
    (runner,) = job["spec"]["job"]["spec"]["containers"]
    assert make_parser().parse_args(runner["command"][1:] + runner["args"]).k == 256
    runner["comand"] = runner.pop("command")
    with pytest.raises(jsonschema.ValidationError, match="comand"):
        jsonschema.validate({"spec": job["spec"]}, schema)


def test_tasks_and_spans_have_names_that_say_what_they_do(cluster):
    dkcode.KMeans(3, max_iter=1).fit(np.tile(ROWS, (2, 1)))

    def names(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans_search_by_name
        return set(dask_scheduler.task_prefixes), set(spans)

    prefixes, spans = cluster.run_on_scheduler(names)
    assert {"KMeans-sample", "KMeans-refine", "KMeans-score"} <= prefixes
    assert {("KMeans", "refine"), ("KMeans", "score")} <= spans
