"""Checks ParallelCluster configurations with its own schema and deny lists, offline."""

import sys
from typing import Any

import yaml
from pcluster.schemas.cluster_schema import ClusterSchema
from pcluster.validators import slurm_settings_validator as slurm


def denied(settings: list[dict[str, Any]], level: str) -> list[str]:
    failures = slurm.CustomSlurmSettingsValidator().execute(
        custom_settings=settings,
        deny_list=slurm.SLURM_SETTINGS_DENY_LIST[level]["Global"],
        settings_level=slurm.CustomSlurmSettingLevel(level),
    )
    return [failure.message for failure in failures]


def faults(config: dict[str, Any]) -> list[Any]:
    errors = ClusterSchema(cluster_name="test").validate(config)
    found = [errors] if errors else []
    scheduling = config["Scheduling"]
    found += denied(scheduling.get("SlurmSettings", {}).get("CustomSlurmSettings", []), "SlurmConf")
    for queue in scheduling["SlurmQueues"]:
        found += denied([queue.get("CustomSlurmSettings", {})], "Queue")
        for resource in queue["ComputeResources"]:
            found += denied([resource.get("CustomSlurmSettings", {})], "ComputeResource")
    return found


for path in sys.argv[1:]:
    with open(path, encoding="utf-8") as file:
        print(path, faults(yaml.safe_load(file)) or "valid")
