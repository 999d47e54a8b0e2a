"""A Harbor task's `task.toml`, with the names and defaults of Harbor 0.26. As there, an unknown key has no effect."""

import re
import tomllib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, model_validator

from localrl.recipe.section import first_problem

Seconds = Annotated[float, Field(gt=0, lt=10**6)]
Megabytes = Annotated[int, Field(gt=0)]
NetworkMode = Literal["no-network", "public", "allowlist"]

_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_UNITS = {"G": 1024, "M": 1, "K": 1 / 1024}
_UNSUPPORTED = {
    "environment": ("gpus", "tpu", "mcp_servers", "skills_dir", "healthcheck"),
    "verifier": ("environment", "collect"),
}


class EnvironmentTable(BaseModel):
    """The `[environment]` table."""

    docker_image: str | None = None
    build_timeout_sec: Seconds = 600
    os: str = "linux"
    cpus: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    memory_mb: Megabytes | None = None
    storage_mb: Megabytes | None = None
    workdir: Annotated[str, Field(pattern=r"^/[^\x00]*$")] | None = None
    env: dict[str, str] = {}
    network_mode: NetworkMode | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_older_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        older: dict[str, Any] = {}
        for key in ("memory", "storage"):
            if isinstance(size := table.get(key), str):
                if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d*)?)\s*([GMK])", size.strip().upper())):
                    raise ValueError(f"{key} must be a size such as '2G', not {size!r}")
                older[f"{key}_mb"] = int(float(found[1]) * _UNITS[found[2]])
                if table.get(f"{key}_mb", older[f"{key}_mb"]) != older[f"{key}_mb"]:
                    raise ValueError(f"{key} and {key}_mb differ")
        if (allowed := table.get("allow_internet")) is not None:
            if not isinstance(allowed, bool):
                raise ValueError("allow_internet must be true or false")
            older["network_mode"] = "public" if allowed else "no-network"
        return older | table


class PhaseTable(BaseModel):
    """The `[agent]`, `[verifier]` or `[solution]` table."""

    timeout_sec: Seconds | None = None
    user: str | int | None = None
    env: dict[str, str] = {}
    network_mode: NetworkMode | None = None
    environment_mode: Literal["shared", "separate"] | None = None


class TaskConfig(BaseModel):
    """What localrl can honour of a `task.toml`."""

    metadata: dict[str, Any] = {}
    environment: EnvironmentTable = EnvironmentTable()
    agent: PhaseTable = PhaseTable()
    verifier: PhaseTable = PhaseTable()
    solution: PhaseTable = PhaseTable()


def read_config(text: str) -> TaskConfig:
    """Raises ValueError, with the key, for what is invalid or cannot be honoured."""
    try:
        raw = tomllib.loads(text)
        config = TaskConfig.model_validate(raw)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"task.toml is not valid TOML: {error}") from None
    except ValidationError as error:
        raise ValueError("task.toml has a wrong {}: {}".format(*first_problem(error))) from None
    asked = [f"{table}.{key}" for table, keys in _UNSUPPORTED.items() for key in keys if raw.get(table, {}).get(key)]
    asked += ["steps"] if raw.get("steps") else []
    asked += ["environment.os"] if config.environment.os.lower() != "linux" else []
    asked += ["verifier.environment_mode"] if config.verifier.environment_mode == "separate" else []
    for name in ("agent", "verifier"):
        if (getattr(config, name).network_mode or config.environment.network_mode) == "allowlist":
            asked.append(f"a network_mode of allowlist for the {name}")
    if asked:
        raise ValueError(f"task.toml sets {' and '.join(asked)}, which localrl cannot provide")
    return config


def variables(table: dict[str, str], key: str) -> dict[str, str]:
    """Harbor fills `${NAME}` from the user's own variables. That would hand a downloaded task any key that it names."""
    found = {}
    for name, value in table.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
            raise ValueError(f"{key} in task.toml has {name!r}, which cannot be a shell's variable")
        if (template := _TEMPLATE.fullmatch(value)) and template[2] is None:
            raise ValueError(f"{key}.{name} in task.toml asks for your {template[1]}, and no task gets your variables")
        found[name] = template[2] if template else value
    return found
