"""A SageMaker training container, with rankrun as its entry point in place of the training toolkit."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from rankrun import typed_files
from rankrun.cluster.platforms import Platform
from rankrun.errors import UsageError
from rankrun.spec import VerdictFile

PORT = 29400
_SIGNS = ("TRAINING_JOB_ARN", "TRAINING_JOB_NAME")
# SageMaker kills 120 s after its SIGTERM.
_GRACE = "110"


def _base(env: Mapping[str, str]) -> str:
    return env.get("SAGEMAKER_BASE_DIR") or "/opt/ml"


def _config(env: Mapping[str, str], name: str) -> str:
    return f"{_base(env)}/input/config/{name}.json"


def failure_file(env: Mapping[str, str]) -> VerdictFile | None:
    here = os.path.isfile(_config(env, "resourceconfig"))
    return VerdictFile(f"{_base(env)}/output/failure", 1 << 16, always=False) if here else None


def detect(env: Mapping[str, str], program: list[str], placed: bool) -> Platform | None:
    path = _config(env, "resourceconfig")
    if not failure_file(env):
        if not placed and (sign := next(filter(env.get, _SIGNS), None)):
            raise UsageError(f"{sign} is set, but {path} does not exist. Outside SageMaker, unset it or pass -H.")
        return None
    resources = _read(path)
    everything = {key: _decoded(value) for key, value in _read(_config(env, "hyperparameters")).items()}
    own = {key: value for key, value in sorted(everything.items()) if not key.startswith("sagemaker_")}
    arguments = [word for key, value in own.items() for word in ("-" * min(2, len(key)) + key, _argument(value))]
    hosts, current = _hosts(resources, everything, path)
    interface = str(resources.get("network_interface_name") or "eth0")

    options = _mpi_options(everything)
    if len(hosts) > 1 and not placed:
        meeting = {"nnodes": len(hosts), "node-rank": hosts.index(current), "rdzv-endpoint": f"{hosts[0]}:{PORT}"}
        options.update({name: (str(value), path) for name, value in meeting.items()})
    defaults = {"grace": _GRACE, "log-dir": f"{_base(env)}/output/data/rankrun"}
    if len(hosts) > 1 and os.path.exists(f"/sys/class/net/{interface}"):
        defaults["network"] = interface

    by_toolkit = "SM_TRAINING_ENV" in env  # which has made the command and the variables already
    job = env.get("TRAINING_JOB_NAME", "")
    return Platform(
        f"SageMaker job {job}".strip(),
        options,
        defaults,
        failure_file(env),
        None if by_toolkit else [*_program(env, program, everything), *arguments],
        {} if by_toolkit else _variables(env, resources, interface, own, arguments),
        current,
        # No secret, but a training job's hosts have a network to themselves.
        token=env.get("TRAINING_JOB_ARN") or job or "sagemaker",
    )


def _read(path: str) -> dict[str, Any]:
    try:
        document = (
            json.loads(typed_files.read(path, "SageMaker's file").strip() or "{}") if os.path.exists(path) else {}
        )
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}. SageMaker writes this file; is it hidden by another?") from None
    if not isinstance(document, dict):
        raise UsageError(f"{path} does not hold a JSON object. SageMaker writes this file; is it hidden by another?")
    return document


def _decoded(value: Any) -> Any:
    """The SDK encodes each value as JSON, and other clients do not."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _argument(value: Any) -> str:
    """As the toolkit spells it, since scripts were written against that."""
    if isinstance(value, dict):
        return ",".join(f"{key}={each}" for key, each in sorted(value.items()))
    return "" if value is None else str(value)


def _hosts(resources: dict[str, Any], settings: dict[str, Any], path: str) -> tuple[list[str], str]:
    hosts, current = resources.get("hosts"), resources.get("current_host")
    if not isinstance(hosts, list) or not all(isinstance(h, str) and re.fullmatch(r"\w[\w.-]*", h) for h in hosts):
        raise UsageError(f"{path}: hosts is not a list of names. SageMaker writes this file; is it hidden by another?")
    if not isinstance(current, str) or current not in hosts:
        raise UsageError(f"{path}: current_host {str(current)[:80]!r} is not among its hosts. Make them agree.")
    chosen, groups = settings.get("sagemaker_distribution_instance_groups"), resources.get("instance_groups")
    if chosen and isinstance(chosen, list) and isinstance(groups, list):
        taking_part = [g for g in groups if isinstance(g, dict) and g.get("instance_group_name") in chosen]
        hosts = [host for host in hosts if any(host in group.get("hosts", ()) for group in taking_part)]
    return (sorted(set(hosts)) if current in hosts else [current]), current


def _mpi_options(settings: dict[str, Any]) -> dict[str, tuple[str, str]]:
    if str(settings.get("sagemaker_mpi_enabled")).lower() != "true":
        return {}
    import shlex

    words = {
        "mpi": ("sagemaker_mpi_enabled", "1"),
        "nproc-per-node": (key := "sagemaker_mpi_num_of_processes_per_host", str(settings.get(key) or "")),
        "np": (key := "sagemaker_mpi_num_processes", str(settings.get(key) or "")),
    }
    custom = re.sub(r"--NCCL_DEBUG[ =]+", "-x NCCL_DEBUG=", str(settings.get("sagemaker_mpi_custom_mpi_options") or ""))
    words["mpi-args"] = "sagemaker_mpi_custom_mpi_options", shlex.join(custom.split())
    return {option: (word, key) for option, (key, word) in words.items() if word}


def _program(env: Mapping[str, str], given: list[str], settings: dict[str, Any]) -> list[str]:
    """The service adds the word train to the entry point."""
    if program := given[:-1] if given[-1:] == ["train"] else given:
        return program
    if script := settings.get("sagemaker_program") or env.get("SAGEMAKER_PROGRAM"):
        return [str(script) if os.path.exists(str(script)) else f"{_base(env)}/code/{script}"]
    raise UsageError('no program was given. Write ENTRYPOINT ["rankrun", "train.py"], or set SAGEMAKER_PROGRAM.')


def _variables(
    env: Mapping[str, str], resources: dict[str, Any], interface: str, own: dict[str, Any], arguments: list[str]
) -> dict[str, str]:
    base, inputs = _base(env), _read(_config(env, "inputdataconfig"))
    channels = {name: f"{base}/input/data/{name}" for name in sorted(inputs)}
    shared = {
        "hosts": resources["hosts"],
        "current_host": resources["current_host"],
        "current_instance_type": resources.get("current_instance_type", "local"),
        "network_interface_name": interface,
        "num_gpus": sum(bool(re.fullmatch(r"nvidia[0-9]+", name)) for name in os.listdir("/dev")),
        "num_cpus": len(os.sched_getaffinity(0)),
        "model_dir": f"{base}/model",
        "input_dir": f"{base}/input",
        "input_config_dir": f"{base}/input/config",
        "input_data_config": inputs,
        "output_dir": f"{base}/output",
        "output_data_dir": f"{base}/output/data",
        "resource_config": resources,
    }
    first = min(resources["hosts"])
    whole = {**shared, "hyperparameters": own, "channel_input_dirs": channels, "job_name": env.get("TRAINING_JOB_NAME")}
    values = {
        **shared,
        "training_env": {**whole, "master_hostname": first, "is_master": first == resources["current_host"]},
        "channels": list(channels),
        "hps": own,
        "user_args": arguments,
        **{f"channel_{name}": folder for name, folder in channels.items()},
        **{f"hp_{name}": value for name, value in own.items() if "=" not in name},
    }
    return {f"SM_{name.upper()}": _compact(value) for name, value in values.items()}


def _compact(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), sort_keys=True)
