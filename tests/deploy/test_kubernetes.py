"""The Kubernetes objects agree with each other, with the image and with the manual."""

from importlib.metadata import version

import yaml

from tests.deploy.files import DEPLOY, stage
from tests.support.needs import ROOT

OBJECTS = {
    each["kind"]: each
    for file in (DEPLOY / "kubernetes").iterdir()
    for each in yaml.safe_load_all(file.read_text())
}
SERVICE, SET = OBJECTS["Service"], OBJECTS["StatefulSet"]["spec"]
POD, JOB = SET["template"]["spec"], OBJECTS["Job"]["spec"]["template"]["spec"]
[SIDECAR], [TRAINER] = POD["containers"], JOB["containers"]
[ENDPOINT] = OBJECTS["ServiceMonitor"]["spec"]["endpoints"]
IMAGE = dict(stage("sidecar"))


def variables(container):
    return {v["name"]: v.get("value") or v["valueFrom"]["secretKeyRef"] for v in container["env"]}


def test_the_trainer_and_prometheus_reach_the_sidecars_port():
    labels = SET["template"]["metadata"]["labels"]
    assert SERVICE["spec"]["selector"] == SET["selector"]["matchLabels"] == labels
    monitored = OBJECTS["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert monitored == SERVICE["metadata"]["labels"]
    [outer], [inner] = SERVICE["spec"]["ports"], SIDECAR["ports"]
    assert outer["targetPort"] == SIDECAR["readinessProbe"]["httpGet"]["port"] == inner["name"]
    assert f"RLVITALS_PORT={inner['containerPort']}" in IMAGE["ENV"].split()
    assert ENDPOINT["port"] == outer["name"]
    name = SERVICE["metadata"]["name"]
    assert variables(TRAINER)["RLVITALS_URL"] == f"http://{name}:{outer['port']}"
    assert f'up{{job="{name}"}}' in (DEPLOY / "prometheus/rules.yml").read_text()


def test_each_client_has_only_its_own_token():
    push, read, admin = (
        variables(SIDECAR)[f"RLVITALS_{kind}_TOKEN"] for kind in ("PUSH", "READ", "ADMIN")
    )
    assert variables(TRAINER)["RLVITALS_TOKEN"] == push
    assert ENDPOINT["authorization"]["credentials"] == read
    assert len({push["key"], read["key"], admin["key"]}) == 3
    manual = (ROOT / "docs/deploy.md").read_text()
    for secret in (push, read, admin):
        assert f"secret generic {secret['name']} " in manual
        assert f"--from-file={secret['key']}=" in manual


def test_the_pod_fits_the_image_and_keeps_its_data():
    assert SIDECAR["image"].endswith(f":{version('rlvitals')}")
    assert IMAGE["USER"].split(":")[0] == str(POD["securityContext"]["runAsUser"])
    [claim] = [each["metadata"]["name"] for each in SET["volumeClaimTemplates"]]
    assert {"name": claim, "mountPath": IMAGE["VOLUME"]} in SIDECAR["volumeMounts"]
    assert f"RLVITALS_DATA_DIR={IMAGE['VOLUME']}/" in IMAGE["ENV"]
    for pod, claims in ((POD, {claim}), (JOB, set())):
        mounted = {each["name"] for each in pod["containers"][0]["volumeMounts"]}
        assert mounted == {each["name"] for each in pod["volumes"]} | claims
