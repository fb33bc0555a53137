"""Validates the cluster files offline. Each check must also fail on mutated copies of its file."""

import ipaddress
import json
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import botocore.loaders
import botocore.model
import botocore.validate
import jsonschema
import pytest
import ray
import yaml
from packaging.requirements import Requirement
from ray.autoscaler._private.util import prepare_config
from ray.dashboard.consts import RAY_JOB_START_TIMEOUT_SECONDS_ENV_VAR
from ray.runtime_env import RuntimeEnv
from ray.scripts.scripts import start
from support.clusters import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
AWS = "cluster.yaml"
KUBERAY = "cluster/rayjob.yaml"
# The keys that Ray's AWS provider reads. The schema accepts any key.
PROVIDER_KEYS = {"type", "region", "availability_zone", "cache_stopped_nodes", "use_internal_ips", "key_pair"}
MIN_DISK_GB = 280  # twice a 70B model in bf16
CHECKS = []
MUTATIONS = []


def register_check(file_name, *mutations):
    """Register a check of `file_name`, with `mutations`, the (old, new) text replacements that it must detect."""

    def register(function):
        CHECKS.append(pytest.param(file_name, function, id=function.__name__))
        for index, (old, new) in enumerate(mutations):
            MUTATIONS.append(pytest.param(file_name, function, old, new, id=f"{function.__name__}-{index}"))
        return function

    return register


@cache
def load_ec2_model():
    return botocore.model.ServiceModel(botocore.loaders.Loader().load_service_model("ec2", "service-2"))


def get_node_types(config):
    """Return the node types of the head and the workers."""
    node_types = config["available_node_types"]
    return node_types["head"], node_types["gpu"]


def parse_start_options(config):
    """Yield the `ray start` options of the head and the workers, as Ray's command line parses them."""
    for key in ("head_start_ray_commands", "worker_start_ray_commands"):
        arguments = shlex.split(config[key][-1])
        assert arguments[:2] == ["ray", "start"]
        flags = {flag for parameter in start.params for flag in parameter.opts}
        assert {argument.split("=")[0] for argument in arguments[2:]} <= flags
        yield start.make_context("start", arguments[2:]).params


def assert_image_is_supported(image):
    """Assert that the package supports the Ray and Python versions in the tag of `image`, and return Ray's."""
    tag = re.fullmatch(r"my-registry/shotcaller-base:(\d+\.\d+\.\d+)-py3(\d+)-cu\d+", image)
    assert tag
    assert f"FROM rayproject/ray:{image.partition(':')[2]}\n" in DOCKERFILE
    requirements = map(Requirement, PROJECT["dependencies"])
    (ray_requirement,) = [requirement for requirement in requirements if requirement.name == "ray"]
    assert tag[1] in ray_requirement.specifier
    assert f"3.{tag[2]}" == (ROOT / ".python-version").read_text().strip()
    return tag[1]


@register_check(AWS, ("idle_timeout_minutes", "idle_timeout_mins"), ("min_workers: 0", "min_workers: none"))
def check_ray_schema(config):
    schema = json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text())
    assert [error.message for error in jsonschema.Draft7Validator(schema).iter_errors(config)] == []


@register_check(AWS, ("head_node_type: head", "head_node_type: hed"), ("{CPU: 0}", "{}"), ("{CPU: 0}", "{CPU: 8}"))
def check_head_exists_and_has_no_cpus(config):
    assert config["head_node_type"] in config["available_node_types"]
    assert config["available_node_types"][config["head_node_type"]]["resources"] == {"CPU": 0}


@register_check(AWS, ("cache_stopped_nodes", "cache_stoped_nodes"), ("region: us-west-2", "region: us-west2"))
def check_provider_keys_and_region(config):
    assert set(config["provider"]) <= PROVIDER_KEYS
    regions = botocore.loaders.Loader().load_data("endpoints")["partitions"][0]["regions"]
    assert config["provider"]["region"] in regions


@register_check(
    AWS,
    ("InstanceMarketOptions", "InstanceMarketOption"),
    ("VolumeSize", "VolumSize"),
    ("Encrypted: true", "Encrypted: always"),
    ("g6e.48xlarge", "g6e.84xlarge"),
    ("gp3", "pg3"),
)
def check_node_configs_are_ec2_requests(config):
    request = load_ec2_model().operation_model("RunInstances").input_shape
    for node in get_node_types(config):
        settings = node["node_config"] | {"MinCount": 1, "MaxCount": 1}
        settings.pop("SubnetIds", None)  # Ray's own key
        assert botocore.validate.ParamValidator().validate(settings, request).generate_report() == ""
        # The validator does not check enumerations.
        assert settings["InstanceType"] in load_ec2_model().shape_for("InstanceType").enum
        assert settings["BlockDeviceMappings"][0]["Ebs"]["VolumeType"] in load_ec2_model().shape_for("VolumeType").enum


@register_check(
    AWS,
    ("min_workers: 0", "min_workers: 1"),
    ("\nmax_workers: 8", "\nmax_workers: 2"),
    ("    max_workers: 8", "    max_workers: 9"),
    ("GPU: 8", "GPU: 16"),
)
def check_workers_scale_from_0_to_64_gpus(config):
    _, worker = get_node_types(config)
    assert worker["min_workers"] == 0
    assert config["max_workers"] == worker["max_workers"] == 8
    assert worker["max_workers"] * worker["resources"]["GPU"] == 64


@register_check(
    AWS,
    ("MarketType: spot", "MarketType: sopt"),
    ("InstanceType: m6i.2xlarge", "InstanceType: m6i.2xlarge\n      InstanceMarketOptions: {MarketType: spot}"),
)
def check_only_workers_are_spot(config):
    markets = [node["node_config"].get("InstanceMarketOptions") for node in get_node_types(config)]
    assert markets == [None, {"MarketType": "spot"}]


@register_check(
    AWS,
    ("SecurityGroupIds: *groups", ""),
    ("type: aws", "type: aws\n  security_group: {IpPermissions: [{IpRanges: [{CidrIp: 0.0.0.0/0}]}]}"),
    ("type: aws", "type: aws\n  security_group: {IpPermissions: [{Ipv6Ranges: [{CidrIpv6: '::/0'}]}]}"),
    ("--dashboard-host=127.0.0.1", "--dashboard-host=0.0.0.0"),
)
def check_no_port_is_public(config):
    # A node type without a group gets the launcher's, which admits SSH from anywhere.
    assert all(node["node_config"].get("SecurityGroupIds") for node in get_node_types(config))
    for cidr in re.findall(r'"CidrIp(?:v6)?": "(.*?)"', json.dumps(config)):
        assert ipaddress.ip_network(cidr).prefixlen >= 16
    head, _ = parse_start_options(config)
    assert ipaddress.ip_address(head["dashboard_host"]).is_loopback


@register_check(
    AWS,
    ("auth_mode: token", "auth_mode: disabled"),
    ("ray start --head", "RAY_AUTH_MODE=disabled ray start --head"),
    ("ray start --address", "RAY_AUTH_MODE=disabled ray start --address"),
    ('65536"]', '65536", "-e RAY_AUTH_TOKEN=secret"]'),
)
def check_token_is_required_and_not_committed(config):
    assert config["auth_mode"] == "token"  # the launcher sets it in the start commands of the head and the workers
    assert "RAY_AUTH" not in json.dumps(config)


@register_check(
    AWS, ("IamInstanceProfile: {Name: shotcaller-worker}", ""), ("IamInstanceProfile: {Name: shotcaller-head}", "")
)
def check_every_node_has_a_role(config):
    assert all("IamInstanceProfile" in node["node_config"] for node in get_node_types(config))


@register_check(AWS, ("VolumeSize: 500", "VolumeSize: 150"))
def check_disks_hold_a_70b_model(config):
    assert all(
        node["node_config"]["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] >= MIN_DISK_GB
        for node in get_node_types(config)
    )


@register_check(
    AWS,
    ("127.0.0.1 --disable-usage-stats", "127.0.0.1"),
    (":6379 --disable-usage-stats", ":6379"),
    ("--autoscaling-config=~/ray_bootstrap_config.yaml", ""),
    ("--port=6379", "--prot=6379"),
    ("--port=6379", "--port=6380"),
)
def check_ray_starts_with_an_autoscaler_and_no_usage_stats(config):
    head, worker = parse_start_options(config)
    assert head["head"] and head["autoscaling_config"] == "~/ray_bootstrap_config.yaml"
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"
    assert head["disable_usage_stats"] and worker["disable_usage_stats"]


@register_check(
    AWS,
    ("2.61.0-py314-cu130", "latest"),
    ("2.61.0", "2.50.0"),
    ("py314", "py312"),
    ("container_name: ray", "container_name: ray\n  worker_image: rayproject/ray:nightly"),
    ("setup_commands: []", ""),
    ("ImageId: *image", ""),
)
def check_nodes_run_the_same_software(config):
    assert_image_is_supported(config["docker"]["image"])
    assert not re.search("(head|worker)_image", json.dumps(config))
    assert len({node["node_config"].get("ImageId") for node in get_node_types(config)}) == 1
    assert prepare_config(config)["worker_setup_commands"] == []  # Ray's default may install a nightly build


def get_pod_groups(job):
    cluster = job["spec"]["rayClusterSpec"]
    return cluster["headGroupSpec"], *cluster["workerGroupSpecs"]


def get_pod_specs(job):
    return [group["template"]["spec"] for group in get_pod_groups(job)]


@register_check(
    KUBERAY, ("--out s3://my-bucket/", "--out "), ("backoffLimit: 3", ""), ("Finishes: true", "Finishes: false")
)
def check_job_retries_from_shared_storage_and_then_ends(job):
    assert (job["apiVersion"], job["kind"]) == ("ray.io/v1", "RayJob")
    arguments = shlex.split(job["spec"]["entrypoint"])
    assert arguments[:2] == ["shotcaller", "run"]
    assert all(arguments[arguments.index(flag) + 1].startswith("s3://") for flag in ("--pool", "--queries", "--out"))
    assert job["spec"].get("backoffLimit", 0) > 0
    assert job["spec"]["shutdownAfterJobFinishes"]


@register_check(
    KUBERAY, ("/wheel/shotcaller-", "/wheel/shotcaller-9"), ("[vllm]", "[vlm]"), ("volumeMounts: *mounts", "")
)
def check_every_pod_installs_the_current_wheel(job):
    (package,) = RuntimeEnv(**yaml.safe_load(job["spec"]["runtimeEnvYAML"]))["pip"]["packages"]
    assert package == f"/wheel/shotcaller-{PROJECT['version']}-py3-none-any.whl[vllm]"
    assert "vllm" in PROJECT["optional-dependencies"]
    for pod in get_pod_specs(job):
        assert {"name": "wheel", "mountPath": "/wheel"} in pod["containers"][0].get("volumeMounts", [])
        assert "wheel" in [volume["name"] for volume in pod["volumes"]]


@register_check(
    KUBERAY,
    ('num-cpus: "0"', 'num-cpus: "4"'),
    ("minReplicas: 0", "minReplicas: 1"),
    ("maxReplicas: 8", "maxReplicas: 9"),
    ("Autoscaling: true", "Autoscaling: false"),
    ("300Gi", "100Gi"),
)
def check_pods_scale_from_0_to_64_gpus(job):
    head, worker = get_pod_groups(job)
    limits = get_pod_specs(job)[1]["containers"][0]["resources"]["limits"]
    assert job["spec"]["rayClusterSpec"]["enableInTreeAutoscaling"]
    assert head["rayStartParams"]["num-cpus"] == "0"
    assert worker["replicas"] == worker["minReplicas"] == 0
    assert worker["maxReplicas"] * limits["nvidia.com/gpu"] == 64
    assert int(limits["ephemeral-storage"].removesuffix("Gi")) >= MIN_DISK_GB


@register_check(
    KUBERAY,
    ("mode: token", "mode: disabled"),
    ("image: *image", "image: *image\n                env: [{name: RAY_AUTH_TOKEN, value: secret}]"),
    ("ClusterIP", "LoadBalancer"),
    ('{disable-usage-stats: "true"}', "{}"),
)
def check_pods_are_private(job):
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert "RAY_AUTH" not in json.dumps(job)
    assert get_pod_groups(job)[0]["serviceType"] == "ClusterIP"
    assert all(group["rayStartParams"].get("disable-usage-stats") == "true" for group in get_pod_groups(job))


@register_check(
    KUBERAY, ('"2.61.0"', '"2.62.0"'), ("image: *image", "image: other"), ("serviceAccountName: *account", "")
)
def check_pods_share_the_aws_image_and_one_account(job):
    image = yaml.safe_load((ROOT / AWS).read_text())["docker"]["image"]
    assert {pod["containers"][0]["image"] for pod in get_pod_specs(job)} == {image}
    assert job["spec"]["rayClusterSpec"]["rayVersion"] == assert_image_is_supported(image)
    head, worker = (pod.get("serviceAccountName") for pod in get_pod_specs(job))
    assert head and head == worker


def test_the_image_installs_every_dependency_and_keeps_its_ray():
    (script,) = re.findall(r"<<'PYTHON'.*?\n(.*?)^PYTHON$", DOCKERFILE, re.DOTALL | re.MULTILINE)
    requirements = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines()
    assert requirements == [
        *PROJECT["dependencies"],
        *PROJECT["optional-dependencies"]["vllm"],
        f"ray=={ray.__version__}",
    ]


def test_every_install_gets_the_same_timeout_and_the_job_start_timeout_exceeds_it():
    job, serve = (yaml.safe_load((ROOT / path).read_text()) for path in (KUBERAY, "serve/config.yaml"))
    environments = [
        yaml.safe_load((ROOT / "cluster/runtime-env.yaml").read_text()),
        yaml.safe_load(job["spec"]["runtimeEnvYAML"]),
        serve["applications"][0]["runtime_env"],
    ]
    (setup_timeout,) = {environment["config"]["setup_timeout_seconds"] for environment in environments}
    assert int(re.search(rf"ENV {RAY_JOB_START_TIMEOUT_SECONDS_ENV_VAR}=(\d+)", DOCKERFILE)[1]) > setup_timeout


@pytest.mark.parametrize(("file_name", "check"), CHECKS)
def test_the_file_passes(file_name, check):
    check(yaml.safe_load((ROOT / file_name).read_text()))


@pytest.mark.parametrize(("file_name", "check", "old", "new"), MUTATIONS)
def test_a_mutated_copy_fails(file_name, check, old, new):
    text = (ROOT / file_name).read_text()
    assert text.count(old) == 1
    with pytest.raises(AssertionError):
        check(yaml.safe_load(text.replace(old, new)))
