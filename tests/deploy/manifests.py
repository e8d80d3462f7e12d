"""Reads the manifests in deploy/kubernetes."""

import os

import pytest
import yaml

from tests.runs import ROOT

FOLDER = ROOT / "deploy" / "kubernetes"
JOBS = ("fixed", "elastic", "paddlejob")

on_request = pytest.mark.skipif(
    not os.environ.get("PSENET_TEST_KUBERNETES"), reason="takes minutes and needs servers: make test-kubernetes"
)


def objects(name):
    """By their kind."""
    return {entry["kind"]: entry for entry in yaml.safe_load_all((FOLDER / f"{name}.yaml").read_text())}


def pod_template(name):
    *_, workload = objects(name).values()
    if workload["kind"] == "PaddleJob":
        return workload["spec"]["paddleReplicaSpecs"]["Worker"]["template"]
    return workload["spec"]["template"]
