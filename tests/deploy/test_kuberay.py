"""The KubeRay files, against a real API server with KubeRay's CRDs. No operator and no kubelet run."""

import json
import secrets
import subprocess

import pytest

from tests.deploy.files import edited, manifests
from tests.programs import program
from tests.service.hosts import LAPTOP, Hosts
from tests.support import ROOT, require, wait_until

CRDS = ROOT.parent / "shared" / "reference" / "kuberay"
OBJECTS = manifests()
HEAD = "spec.headGroupSpec.template.spec.containers.0"
WORKERS = "spec.workerGroupSpecs.0"


def cluster_of(resource):
    return resource["spec"].get("rayClusterSpec", resource["spec"])


def templates_of(resource):
    cluster = cluster_of(resource)
    templates = [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    return templates + list(filter(None, [resource["spec"].get("submitterPodTemplate")]))


def oversights(resource):
    """What the API server lets through, and the operator refuses or we do not want."""
    spec, cluster, templates = resource["spec"], cluster_of(resource), templates_of(resource)
    guarded = OBJECTS["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    checks = {
        "submissionMode": spec.get("submissionMode", "K8sJobMode") == "K8sJobMode",
        "a TTL without shutdown": not spec.get("ttlSecondsAfterFinished") or spec["shutdownAfterJobFinishes"],
        "deletes what was not sent": not spec.get("shutdownAfterJobFinishes"),
        "replicas": all(
            0 <= group["minReplicas"] <= group["replicas"] <= group["maxReplicas"] > 0
            for group in cluster["workerGroupSpecs"]
        ),
        "no token": cluster.get("authOptions") == {"mode": "token"},
        "exposed": cluster["headGroupSpec"]["serviceType"] == "ClusterIP",
        "several images": len({one["image"] for pod in templates for one in pod["spec"]["containers"]}) == 1,
        "outside the policy": all(guarded.items() <= pod["metadata"]["labels"].items() for pod in templates),
        "autoscaler v2 and restarts": not cluster.get("enableInTreeAutoscaling")
        or all(pod["spec"]["restartPolicy"] == "Never" for pod in templates),
    }
    return [finding for finding, passed in checks.items() if not passed]


@pytest.mark.parametrize("kind", ["RayCluster", "RayJob"])
def test_there_is_no_oversight(kind):
    assert oversights(OBJECTS[kind]) == []


def test_gpu_workers_scale_from_none():
    spec = OBJECTS["RayCluster"]["spec"]
    (group,) = spec["workerGroupSpecs"]
    assert spec["enableInTreeAutoscaling"] and group["minReplicas"] == 0
    assert group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"


@pytest.mark.parametrize(
    ("kind", "path", "value", "finding"),
    [
        ("RayJob", "spec.submissionMode", "K8SJobMode", "submissionMode"),
        ("RayJob", "spec.ttlSecondsAfterFinished", 60, "a TTL without shutdown"),
        ("RayJob", "spec.shutdownAfterJobFinishes", True, "deletes what was not sent"),
        ("RayJob", "spec.submitterPodTemplate.metadata.labels", {}, "outside the policy"),
        ("RayCluster", f"{WORKERS}.minReplicas", 9, "replicas"),
        ("RayCluster", f"{WORKERS}.template.spec.restartPolicy", "Always", "autoscaler v2 and restarts"),
        ("RayCluster", "spec.authOptions", None, "no token"),
        ("RayCluster", "spec.headGroupSpec.serviceType", "LoadBalancer", "exposed"),
        ("RayCluster", f"{HEAD}.image", "other", "several images"),
    ],
)
def test_an_oversight_would_be_found(kind, path, value, finding):
    assert oversights(edited(OBJECTS[kind], path, value)) == [finding]


@pytest.fixture(scope="module")
def refusal(tmp_path_factory):
    """Sends a resource, and each of its pods, as a dry run. Returns what the server objects to."""
    require(CRDS.is_dir(), "KubeRay's CRDs are not in ../shared/reference/kuberay")
    with Hosts(tmp_path_factory.mktemp("kubernetes"), []) as hosts:
        kubectl = start_api_server(hosts)
        hosts.check(LAPTOP, [*kubectl, "apply", "--server-side", "--filename", CRDS])
        # `kubectl wait` fails on a CRD that has no status yet.
        wait_until(lambda: hosts.run(LAPTOP, [*kubectl, "get", "rayclusters,rayjobs"]).returncode == 0)
        create = [*kubectl, "create", "--validate=strict", "--warnings-as-errors", "--filename=-"]
        hosts.check(LAPTOP, create, input=json.dumps(OBJECTS["Namespace"]))

        def refusal(resource):
            items = [resource, *pods_of(resource)] if resource["kind"].startswith("Ray") else [resource]
            done = hosts.run(LAPTOP, [*create, "--dry-run=server"], input="\n".join(map(json.dumps, items)))
            assert done.returncode != 0 or done.stdout.count("created (server dry run)") == len(items)
            return done.stderr

        yield refusal


def pods_of(resource):
    """A CRD checks a pod's field names, but not their values or the namespace's security level."""
    pods = []
    for number, template in enumerate(templates_of(resource)):
        metadata = template["metadata"] | resource["metadata"] | {"name": f"pod-{number}"}
        pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
    if options := cluster_of(resource).get("autoscalerOptions"):
        # The operator adds this container to the head.
        sidecar = {"name": "autoscaler", "image": "any", "securityContext": options.get("securityContext")}
        pods[0] = edited(pods[0], "spec.containers", [*pods[0]["spec"]["containers"], sidecar])
    return pods


def start_api_server(hosts):
    folder, token = hosts.storage(LAPTOP), secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    hosts.check(LAPTOP, [program("openssl"), "genrsa", "-out", "accounts.key", "2048"])
    api_server = [
        *(program("kube-apiserver"), "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=."),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *("--token-auth-file=tokens", "--service-account-issuer=test"),
        *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
        # No controller runs that would make a namespace's default account.
        "--disable-admission-plugins=ServiceAccount",
    ]
    with (folder / "log").open("w") as log:
        hosts.popen(LAPTOP, [program("etcd")], stdout=log, stderr=subprocess.STDOUT)
        server = hosts.popen(LAPTOP, api_server, stdout=log, stderr=subprocess.STDOUT)
    kubectl = [program("kubectl"), "--server=https://127.0.0.1:6443", f"--token={token}"]
    kubectl.append("--certificate-authority=apiserver.crt")
    ready = ["sh", "-c", 'sleep 1 && "$@"', "-", *kubectl, "get", "--raw=/readyz"]
    wait_until(lambda: hosts.run(LAPTOP, ready).returncode == 0, server)
    return kubectl


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(OBJECTS.keys() - {"Namespace"}))
def test_the_api_server_accepts_it(refusal, kind):
    assert refusal(OBJECTS[kind]) == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "path", "value", "objection"),
    [
        ("RayCluster", f"{WORKERS}.maxReplica", 8, "unknown field"),
        ("RayCluster", "spec.authOptions.mode", "password", "Unsupported value"),
        ("RayCluster", f"{HEAD}.resources.requests.cpu", "5", "less than or equal to cpu limit"),
        ("RayCluster", f"{HEAD}.securityContext.runAsNonRoot", False, "violates PodSecurity"),
        ("RayCluster", "spec.autoscalerOptions.securityContext", None, "violates PodSecurity"),
        ("RayJob", "spec.rayClusterSpec.headGroupSpec.rayStartParams.num-cpus", 0, "must be of type string"),
        ("RayJob", "spec.rayClusterSpec.headGroupSpec.template.spec.volumes", None, "Not found"),
        ("NetworkPolicy", "spec.ingress.1.ports.0.port", 82650, "between 1 and 65535"),
    ],
)
def test_the_api_server_would_refuse_a_mistake(refusal, kind, path, value, objection):
    assert objection in refusal(edited(OBJECTS[kind], path, value))
