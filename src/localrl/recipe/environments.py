"""The settings of each environment."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from localrl.recipe.section import Section


class AnyEnvSettings(Section):
    validation_tasks: int | None = Field(
        None, ge=0, description="Training tasks that are set aside. Null takes an eighth, up to 32, if there are 64."
    )


class HouseholdSettings(AnyEnvSettings):
    name: Literal["household"] = Field(description="The environment.")
    max_steps: int = Field(8, ge=1, description="An episode's steps, harness calls included.")
    houses: int = Field(12, ge=1, le=1000, description="The number of seen houses, and of unseen ones.")
    seed: int = Field(0, ge=0, description="Decides the layouts and which tasks are held out.")


class AlfworldSettings(AnyEnvSettings):
    name: Literal["alfworld"] = Field(description="The environment.")
    max_steps: int = Field(70, ge=1, description="An episode's steps, harness calls included.")
    data: str | None = Field(None, description="The games' folder. Null fetches them, on first use.")
    admissible_commands: bool = Field(False, description="List the valid commands after each observation.")
    workers: int = Field(2, ge=1, description="Processes that run games.")
    timeout: float = Field(120.0, gt=0, description="Seconds that a game may take to load or to answer.")


class OwnTasksSettings(AnyEnvSettings):
    unseen_tasks: str | None = Field(
        None, description="Further tasks, in the form of `env.tasks`, to score as `unseen`."
    )
    held_out: float = Field(0.2, ge=0, le=1, description="The share of the tasks that is kept for scoring, as `seen`.")
    pass_score: float = Field(1.0, description="An episode with this score or more is won.")


class AnsweredSettings(OwnTasksSettings):
    answer_form: str = Field(
        'End your reply with "Answer:" and then the answer alone.',
        description="Joins the system prompt where the rows' answers grade. With `sft.data`, it is empty by default.",
    )


class ToolsSettings(AnsweredSettings):
    name: Literal["tools"] = Field(description="The environment.")
    file: str = Field(description="A Python file that defines the class.")
    factory: str = Field("Environment", description="The name of the class, or of a function that returns an instance.")
    tasks: str | None = Field(None, description="Rows whose columns go to `reset`. Null leaves the tasks to the class.")
    seeds: int = Field(1000, ge=5, le=10**6, description="The number of tasks, where the class makes its own.")
    verdict: str | None = Field(None, description="A reward function in that file, which gives an episode's score.")
    expert: str | None = Field(None, description="A generator function in that file, which plays demonstrations.")
    withheld: list[str] = Field([], description="Methods that are not offered. Calling one is flagged.")
    max_steps: int = Field(8, ge=1, description="An episode's steps, harness calls and the final answer included.")
    timeout: float = Field(60.0, gt=0, description="Seconds that a method may take, before its episode is given up.")


class PromptsSettings(AnsweredSettings):
    name: Literal["prompts"] = Field(description="The environment.")
    tasks: str = Field(description="Rows with a `prompt` column: a file, a folder or a hub data set.")
    file: str | None = Field(None, description="A Python file that defines `env.verdict`.")
    verdict: str | None = Field(
        None, description="A reward function that gives the score. Null compares with `answer`."
    )
    max_steps: int = Field(1, ge=1, description="Replies in an episode. The first that calls nothing ends it.")

    @model_validator(mode="after")
    def _verdict_has_a_file(self) -> Self:
        if bool(self.file) != bool(self.verdict):
            raise ValueError("env.verdict names a function in env.file. Set both, or neither")
        return self


class TerminalSettings(OwnTasksSettings):
    name: Literal["terminal"] = Field(description="The environment.")
    tasks: str | None = Field(None, description="Harbor task folders, or HumanEval or MBPP rows. Null generates tasks.")
    generated: int = Field(1000, ge=5, le=10**5, description="The number of generated tasks.")
    seed: int = Field(0, ge=0, description="Decides the generated tasks.")
    check_tasks: int = Field(
        8, ge=0, description="Your tasks to try first: a solution must pass, and no work must fail."
    )
    withheld: list[Literal["shell", "view", "search", "edit"]] = Field(
        [], description="Tools that are not offered. Calling one is flagged."
    )
    max_steps: int = Field(20, ge=1, description="An episode's steps, harness calls and the final answer included.")
    view_lines: int = Field(100, ge=1, description="The lines that `view` shows at a time.")
    output_chars: int = Field(4000, ge=200, description="The most characters of a result. The middle is left out.")
    sandbox: Literal["bubblewrap", "unsafe-none"] = Field(
        "bubblewrap", description="`unsafe-none` runs the model's commands as you, with your files and network."
    )
    command_seconds: float = Field(20.0, gt=0, description="The time limit of a command.")
    test_seconds: float = Field(60.0, gt=0, description="The time limit of the tests, unless `task.toml` has one.")
    memory_mb: int = Field(1024, ge=64, description="The memory limit of a command, with all its processes.")
    disk_mb: int = Field(256, ge=1, description="The limit on an episode's files, which are held in memory.")
    processes: int = Field(64, ge=8, description="The most processes and threads of a command.")


EnvSettings = HouseholdSettings | AlfworldSettings | ToolsSettings | PromptsSettings | TerminalSettings

BY_NAME: dict[str, type[Section]] = {
    get_args(kind.model_fields["name"].annotation)[0]: kind for kind in get_args(EnvSettings)
}


def teaches_answer_form(raw: dict[str, Any]) -> bool:
    """Whether a recipe has SFT data, whose prompts must stay as they are."""
    return isinstance(raw.get("sft"), dict) and bool(raw["sft"].get("data"))


def without_answer_form(raw: dict[str, Any]) -> None:
    """Unless the recipe names one."""
    if isinstance(env := raw.get("env"), dict) and env.get("name") in ("tools", "prompts"):
        env.setdefault("answer_form", "")


def with_defaults_of_env(raw: Any) -> Any:
    """A recipe, with the defaults that depend on its environment filled in."""
    sections: list[Any] = (
        [raw.get(name, {}) for name in ("env", "agent", "harness")] if isinstance(raw, dict) else [None]
    )
    if not all(isinstance(section, dict) for section in sections):
        return raw
    env, agent, harness = sections
    name = env.get("name")
    if name == "prompts":
        harness = {"mode": "off"} | harness
        env = env if harness["mode"] == "off" else {"max_steps": 4} | env
    if teaches_answer_form(raw):
        without_answer_form({"env": (env := dict(env))})
    if name in ("tools", "terminal") or (name == "prompts" and harness["mode"] != "off"):
        agent = {"actions": "tools"} | agent
    return raw | {"env": env, "agent": agent, "harness": harness} if env else raw
