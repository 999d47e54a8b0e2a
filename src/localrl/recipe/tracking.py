"""The settings that send a run's metrics elsewhere."""

from pydantic import Field

from localrl.recipe.section import Section


class TrackerSettings(Section):
    tensorboard: bool = Field(False, description="Write TensorBoard's event files, in the run's `tensorboard` folder.")
    wandb: str | None = Field(None, min_length=1, description="The Weights & Biases project to log to.")
