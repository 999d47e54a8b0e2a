"""A teacher in an Ollama on this machine, which holds the GPU for minutes after its last reply."""

import time
from ipaddress import ip_address
from urllib.parse import urlsplit

import httpx

from localrl import console
from localrl.recipe.endpoints import EndpointSettings, key_in

_SECONDS = 30.0
"""How long Ollama is given to free the memory."""


def is_local(teacher: EndpointSettings | None) -> bool:
    host = teacher and urlsplit(teacher.base_url).hostname
    try:
        address = ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def unload_teacher(teacher: EndpointSettings | None) -> None:
    """Unloads that model, and no other, if it is loaded in an Ollama at that address. Ollama loads it again on use."""
    if not teacher or not is_local(teacher):
        return
    key = teacher.api_key_env and key_in(teacher.api_key_env, "The teacher's api_key_env")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    root = teacher.base_url.rstrip("/").removesuffix("/v1")
    with httpx.Client(base_url=root, headers=headers, timeout=_SECONDS, trust_env=False) as client:
        if not _is_loaded(client, teacher.model):
            return
        console.say(f"Unloading {teacher.model} from Ollama, to leave its memory to training.")
        deadline = time.monotonic() + _SECONDS
        try:
            client.post("/api/generate", json={"model": teacher.model, "keep_alive": 0}).raise_for_status()
        except httpx.HTTPError:
            deadline = 0
        while loaded := _is_loaded(client, teacher.model):  # It answers before the model has gone.
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
    if loaded:
        console.warn(f"Ollama still holds {teacher.model}. If memory runs out, run `ollama stop {teacher.model}`.")


def _is_loaded(client: httpx.Client, model: str) -> bool:
    """False for a server of another kind. Ollama ignores case, and a name with no tag means the latest."""
    try:
        names = {entry["name"].lower() for entry in client.get("/api/ps").raise_for_status().json()["models"]}
    except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError):
        return False
    return not names.isdisjoint({model.lower(), f"{model.lower()}:latest"})
