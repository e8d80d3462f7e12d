"""The files in deploy against the code, with no server."""

import re

import pytest

from psenet.commands import build_parser
from psenet.errors import InputError, Interrupted
from tests.deploy.manifests import JOBS, objects, pod_template
from tests.runs import ROOT


@pytest.mark.parametrize("name", JOBS)
def test_the_parser_accepts_a_pods_arguments(name):
    (container,) = pod_template(name)["spec"]["containers"]
    assert build_parser().parse_args(container["args"]).resume


@pytest.mark.parametrize(("name", "for_wrong_input"), [("fixed", "FailJob"), ("elastic", "FailIndex")])
def test_the_failure_policy_has_our_exit_codes(name, for_wrong_input):
    rules = objects(name)["Job"]["spec"]["podFailurePolicy"]["rules"]
    actions = {code: rule["action"] for rule in rules for code in rule.get("onExitCodes", {}).get("values", ())}
    assert actions == {Interrupted.exit_code: "Ignore", InputError.exit_code: for_wrong_input}


@pytest.mark.parametrize("name", [*JOBS, "etcd"])
def test_the_network_policy_selects_the_pods(name):
    selector = objects(name)["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    assert selector.items() <= pod_template(name)["metadata"]["labels"].items()


def test_the_image_gets_every_source_folder():
    folders = re.findall(r'"(\w+)"', re.search(r"^FOLDERS = .*", (ROOT / "setup.py").read_text(), re.M)[0])
    assert {f"!{folder}" for folder in ("psenet", *folders)} <= set((ROOT / ".dockerignore").read_text().splitlines())
