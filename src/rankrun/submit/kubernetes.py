"""An Indexed Job, with the Service through which its pods find each other and the Secret with which they prove it."""

from __future__ import annotations

import json
import math
import re
import subprocess
import sys
import threading
import time
from typing import Any, NamedTuple

from rankrun.submit.request import Request, call

_OWNER = "app.kubernetes.io/instance"
_PORT = 29500
# Beyond the ranks' grace, for the verdict to be written.
_VERDICT_TIME = 15


class Volume(NamedTuple):
    source: dict[str, Any]
    target: str
    read_only: bool


class Pods(NamedTuple):
    image: str
    namespace: str | None
    volumes: list[Volume]
    shm_size: int | None
    gpu_resource: str
    rdma: dict[str, int]


def manifest(request: Request, pods: Pods, token: str) -> list[dict[str, Any]]:
    name, nodes = request.name, (request.nodes or 1) + request.spare
    labels = {"app.kubernetes.io/managed-by": "rankrun", _OWNER: name}

    def item(version: str, kind: str, **fields: Any) -> dict[str, Any]:
        metadata = {"name": name, **({"namespace": pods.namespace} if pods.namespace else {}), "labels": dict(labels)}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    shm = {"emptyDir": {"medium": "Memory", **({"sizeLimit": str(pods.shm_size)} if pods.shm_size else {})}}
    volumes = [Volume(shm, "/dev/shm", False), *pods.volumes]
    pod = {
        "restartPolicy": "Never",
        "subdomain": name,
        "terminationGracePeriodSeconds": math.ceil(request.grace) + _VERDICT_TIME,
        "containers": [_container(request, pods, volumes)],
        "volumes": [{"name": f"volume-{index}", **volume.source} for index, volume in enumerate(volumes)],
    }
    job = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes, "backoffLimit": 0}
    job.update({"activeDeadlineSeconds": math.ceil(request.seconds)} if request.seconds else {})
    if request.recovers:  # a pod that is evicted, or whose node dies, is replaced and joins again
        rule = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
        job["podFailurePolicy"] = {"rules": [rule]}
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {_OWNER: name},
        "ports": [{"name": "rankrun", "port": _PORT}],
    }
    return [
        item("v1", "Secret", stringData={"RANKRUN_TOKEN": token, **request.secrets}),
        item("v1", "Service", spec=service),
        item("batch/v1", "Job", spec={**job, "template": {"metadata": {"labels": dict(labels)}, "spec": pod}}),
    ]


def _container(request: Request, pods: Pods, volumes: list[Volume]) -> dict[str, Any]:
    nodes = request.nodes or 1
    per_node = request.ranks_per_node or (request.ranks and math.ceil(request.ranks / nodes)) or request.gpus_per_node
    devices = {**({pods.gpu_resource: request.gpus_per_node} if request.gpus_per_node else {}), **pods.rdma}
    # CPUs are a limit too, since the threads follow the limit, and without one they would follow the whole node.
    amounts = {"cpu": request.cpus_per_rank and request.cpus_per_rank * (per_node or 1), "memory": request.memory}
    limits = {key: str(amount) for key, amount in {**amounts, **devices}.items() if amount}
    place = [request.nnodes, *[f"--master-addr={request.name}-0.{request.name}"] * (nodes + request.spare > 1)]
    return {
        "name": "rankrun",
        "image": pods.image,
        "command": ["rankrun", "run"],
        # Kubernetes expands $(NAME), and makes $$ into $.
        "args": [word.replace("$", "$$") for word in (*place, *request.words)],
        "envFrom": [{"secretRef": {"name": request.name}}],
        "resources": {"limits": limits},
        **({"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}} if pods.rdma else {}),
        "volumeMounts": [
            {"name": f"volume-{index}", "mountPath": volume.target, **({"readOnly": True} if volume.read_only else {})}
            for index, volume in enumerate(volumes)
        ],
    }


def as_yaml(items: list[dict[str, Any]]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        pass

    def text(dumper: Dumper, value: str) -> Any:
        """Go's YAML reads more bare words as numbers or truth values than Python's does, such as 1e-3 and y."""
        bare = re.fullmatch(r"(--)?[A-Za-z/][\w./=-]+", value, re.ASCII)
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, None if bare else '"')

    Dumper.add_representer(str, text)
    return str(yaml.dump_all(items, Dumper=Dumper, sort_keys=False, width=1 << 20))


class Kubectl:
    def __init__(self, name: str, namespace: str | None) -> None:
        self._name = name
        self._argv = ["kubectl", *([f"--namespace={namespace}"] if namespace else [])]

    @property
    def removal(self) -> str:
        return " ".join([*self._argv, "delete", "job,service,secret", self._name])

    def submit(self, content: str) -> None:
        for trial in (["--dry-run=server"], []):  # so that a refusal leaves no part behind
            call([*self._argv, "create", *trial, "--filename=-"], content.encode())

    def follow(self) -> int:
        """Streams each pod's log from when it starts, and returns the job's status."""
        streams: dict[str, threading.Thread] = {}
        said: set[str] = set()
        while True:
            job = self._get("job", self._name)["status"]
            pods = self._get("pods", f"--selector={_OWNER}={self._name}")["items"]
            for pod in pods:
                name, status = pod["metadata"]["name"], pod["status"]
                if status.get("phase", "Pending") != "Pending" and name not in streams:
                    streams[name] = threading.Thread(target=self._stream, args=(name,), daemon=True)
                    streams[name].start()
                elif name not in streams and (reason := _why_waiting(status)) and reason not in said:
                    said.add(reason)
                    print(f"rankrun: {name} is waiting: {reason}", file=sys.stderr)
            endings = {c["type"] for c in job.get("conditions", ()) if c["status"] == "True"} & {"Complete", "Failed"}
            if endings:
                break
            time.sleep(1)
        for stream in streams.values():
            stream.join(30)
        states = (each["state"] for pod in pods for each in pod["status"].get("containerStatuses", ()))
        codes = (state["terminated"]["exitCode"] for state in states if "terminated" in state)
        return 0 if endings == {"Complete"} else int(next(filter(None, codes), 1))

    def _get(self, *words: str) -> Any:
        return json.loads(call([*self._argv, "get", *words, "--output=json"]))

    def _stream(self, pod: str) -> None:
        with subprocess.Popen([*self._argv, "logs", "--follow", pod], stdout=subprocess.PIPE) as kubectl:
            for line in kubectl.stdout or ():
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()


def _why_waiting(status: dict[str, Any]) -> str:
    unscheduled = (c for c in status.get("conditions", ()) if c["type"] == "PodScheduled" and c["status"] == "False")
    waiting = (each["state"].get("waiting", {}) for each in status.get("containerStatuses", ()))
    return str(next((each["message"] for each in (*unscheduled, *waiting) if each.get("message")), ""))
