"""Starts a run from another's SFT, and reads its GRPO metrics."""

from localrl.runs.logs import read_metrics


def grpo_steps(folder):
    return [row for row in read_metrics(folder / "metrics.jsonl") if row["stage"] == "grpo"]


def from_sft(run):
    return ["sft=null", f"model.adapter={run}/sft/adapter", f"harness.experience_file={run}/sft/experience.json"]


def weights(run):
    return (run / "grpo/adapter/adapter_model.safetensors").read_bytes()
