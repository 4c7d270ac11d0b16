"""Installs the chart in a real control plane. Pods are created, but never scheduled."""

import pytest

from tests.deploy import control_plane
from tests.deploy.chart import CHART, EVERYTHING, EXAMPLES, TIERS, Release, helm, part_of
from tests.support.tiers.cluster import eventually

pytestmark = pytest.mark.slow

_BY_ZONE = {"topologyKey": "zone", "labelSelector": {}}
_PLACED = {
    "nodeSelector": {"pool": "a"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_BY_ZONE]}},
    "topologySpreadConstraints": [_BY_ZONE | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}],
    "podLabels": {"team": "7"},
    "podAnnotations": {"note": "true"},
    "volumes": [{"name": "media", "persistentVolumeClaim": {"claimName": "media"}}],
    "volumeMounts": [{"name": "media", "mountPath": "/media", "readOnly": True}],
}
_WHAT_EXAMPLES_LEAVE_OUT = {
    "image": {"tag": "1", "pullSecrets": ["pull"]},
    "serviceAccountName": "default",
    "gateway": _PLACED | {"service": {"type": "LoadBalancer", "annotations": {"a": "1"}}},
    "encoder": _PLACED | {"maxUnavailable": "25%"},
    "decoder": _PLACED,
    "batch": _PLACED,
    "ingress": {"className": "front", "annotations": {"a": "1"}},
    "networkPolicy": {"clients": [{"podSelector": {}}], "scrapers": [], "egress": []},
    "monitoring": {"labels": {"release": "1"}},
}
CASES = {name: [file] for name, file in EXAMPLES.items()} | {
    "defaults": [],
    "all-at-once": [*EVERYTHING, _WHAT_EXAMPLES_LEAVE_OUT],
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane.running(tmp_path_factory.mktemp("control-plane")) as started:
        yield started


@pytest.fixture
def namespace(plane):
    return plane.namespace()


@pytest.fixture
def install(plane, namespace):
    def install_or_upgrade(*values):
        arguments = "upgrade", "--install", "vlm", CHART, "--namespace", namespace
        done = helm(*arguments, values=values, kubeconfig=plane.kubeconfig)
        assert done.returncode == 0, done.stderr

    return install_or_upgrade


@pytest.fixture
def pods(plane, namespace):
    return lambda part=None: plane.items("api/v1", namespace, "pods", part)


@pytest.mark.parametrize("case", CASES)
def test_every_object_is_accepted_and_its_pods_are_admitted(plane, namespace, pods, case):
    longest_name = "a" * 53
    release = Release(*CASES[case], name=longest_name, namespace=namespace)
    for manifest in release.objects:
        created = plane.create(manifest)
        assert created.is_success, created.text
        assert not created.headers.get_list("warning")

    parts = {*TIERS, *release.all("Job")}
    eventually(lambda: set(map(part_of, pods())) == parts)


def test_that_check_refuses_a_misspelt_field_and_a_pod_that_may_be_root(plane, namespace):
    template = Release(namespace=namespace).template("decoder")
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "namespace": namespace}}

    def create(**changes):
        return plane.create(pod | {"spec": template["spec"] | changes}, dryRun="All")

    assert create().is_success
    assert "unknown field" in create(enableServiceLink=False).json()["message"]
    assert "runAsNonRoot" in create(securityContext={}).json()["message"]


def test_an_upgrade_replaces_the_job_only_if_it_has_changed(plane, namespace, install):
    def job_after(values):
        install(*EVERYTHING, values)
        [job] = plane.items("apis/batch/v1", namespace, "jobs")
        return job["metadata"]["uid"]

    first = job_after({})
    assert job_after({"encoder": {"gpus": 2}}) == first
    assert job_after({"image": {"tag": "next"}}) != first


def test_a_tiers_only_pod_does_not_block_its_nodes_drain(plane, namespace, install, pods):
    install()
    [pod] = eventually(lambda: pods("decoder"))
    plane.report(pod, phase="Running", conditions=[{"type": "Ready", "status": "True"}])

    def budget():
        [only] = plane.items("apis/policy/v1", namespace, "poddisruptionbudgets", "decoder")
        return only["status"]["currentHealthy"] and only["status"]

    assert eventually(budget)["disruptionsAllowed"] == 1


def test_a_shard_runs_again_only_if_it_stopped_before_its_end(plane, namespace, install, pods):
    # How each shard's first pod ends: its exit status, and whether it was evicted.
    ends = [(0, False), (1, False), (2, False), (3, False), (137, False), (143, True)]
    install(EXAMPLES["batch"], {"batch": {"shards": len(ends), "retries": 1}})

    def annotation(pod, name):
        return int(pod["metadata"]["annotations"].get(f"batch.kubernetes.io/job-{name}", 0))

    eventually(lambda: len(pods("batch")) == len(ends))
    for pod in pods("batch"):
        status, is_evicted = ends[annotation(pod, "completion-index")]
        container = {"name": "batch", "image": "tandem", "imageID": "", "ready": False}
        container |= {"restartCount": 0, "state": {"terminated": {"exitCode": status}}}
        evicted = {"type": "DisruptionTarget", "status": "True"}
        plane.report(
            pod,
            phase="Failed" if status else "Succeeded",
            containerStatuses=[container],
            conditions=[evicted] if is_evicted else [],
        )

    def retries_used():
        again = [pod for pod in pods("batch") if pod["status"]["phase"] == "Pending"]
        used = {
            annotation(p, "completion-index"): annotation(p, "index-failure-count") for p in again
        }
        return len(used) >= 3 and used

    assert eventually(retries_used) == {3: 1, 4: 1, 5: 0}
    [job] = plane.items("apis/batch/v1", namespace, "jobs")
    assert (job["status"]["completedIndexes"], job["status"]["failedIndexes"]) == ("0", "1,2")
