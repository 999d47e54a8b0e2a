"""The settings of each environment."""

from typing import Any, Literal, Self, get_args

from pydantic import model_validator

from localrl.recipe.section import DATA, FILE, FOLDER, MAY_CHANGE, NO_LIMIT, PROMPT_ADDITION, Limit, Section, setting


class AnyEnvSettings(Section):
    """The settings that all environments share."""

    validation_tasks: int | None = setting(
        None, "Training tasks to set aside for validation. Null takes 1 in 8, up to 32, from 64 or more.", ge=0
    )


class HouseholdSettings(AnyEnvSettings):
    """The built-in [household errands](environments.md#household)."""

    name: Literal["household"] = setting(..., "The environment.")
    max_steps: int = setting(8, "The most steps in an episode, harness calls included.", ge=1)
    houses: int = setting(12, "The number of seen houses, and of unseen ones.", ge=1, le=1000)
    seed: int = setting(0, "Decides the layouts and which tasks are held out.", NO_LIMIT, ge=0)


class AlfworldSettings(AnyEnvSettings):
    """The [ALFWorld](environments.md#alfworld) benchmark's text games."""

    name: Literal["alfworld"] = setting(..., "The environment.")
    max_steps: int = setting(70, "The most steps in an episode, harness calls included.", ge=1)
    data: str | None = setting(
        None, "The games' folder. Null downloads them into `$ALFWORLD_DATA` or `~/.cache/alfworld`.", FOLDER
    )
    admissible_commands: bool = setting(False, "List the valid commands after each observation.")
    workers: int = setting(2, "Processes that run games.", MAY_CHANGE, Limit(256), ge=1)
    timeout: float = setting(120.0, "Seconds that a game may take to load or to answer.", MAY_CHANGE, gt=0)


class OwnTasksSettings(AnyEnvSettings):
    """The settings of environments whose tasks may come from the user's files."""

    unseen_tasks: str | None = setting(None, "Further tasks, in the form of `env.tasks`, to score as `unseen`.", DATA)
    held_out: float = setting(0.2, "The share of the tasks that is held out for evaluation, as `seen`.", ge=0, le=1)
    pass_score: float = setting(1.0, "An episode with this score or more is won.")


class AnsweredSettings(OwnTasksSettings):
    """The settings of environments that can grade a reply against the `answer` of its row."""

    answer_form: str = setting(
        'End your reply with "Answer:" and then the answer alone.',
        "Added to the system prompt when replies are graded against the rows' [answers](own.md#answers). With "
        "`sft.data`, it is empty by default.",
        PROMPT_ADDITION,
    )


class ToolsSettings(AnsweredSettings):
    """[Your own class](own.md#a-class), whose methods are the tools. `agent.actions` defaults to `tools`."""

    name: Literal["tools"] = setting(..., "The environment.")
    file: str = setting(..., "A Python file that defines the class.", FILE)
    factory: str = setting("Environment", "The name of the class, or of a function that returns an instance.")
    tasks: str | None = setting(
        None, "Rows whose columns are passed to `reset`. Null lets the class make its tasks.", DATA
    )
    seeds: int = setting(1000, "The number of tasks, where the class makes its own.", ge=5, le=10**6)
    verdict: str | None = setting(None, "A reward function in that file, which gives an episode's score.")
    expert: str | None = setting(None, "A generator function in that file, which plays demonstrations.")
    withheld: list[str] = setting([], "Methods that the model is not offered. Calling one counts as cheating.")
    max_steps: int = setting(8, "The most steps in an episode, with harness calls and the final answer.", ge=1)
    timeout: float = setting(60.0, "Seconds that a method may take, before its episode is given up.", MAY_CHANGE, gt=0)


class PromptsSettings(AnsweredSettings):
    """[A dataset of prompts](own.md#prompts).

    `harness.mode` defaults to `off`. With it on, `env.max_steps` defaults to 4 and `agent.actions` to `tools`.
    """

    name: Literal["prompts"] = setting(..., "The environment.")
    tasks: str = setting(..., "Rows with a `prompt` column: a file, a folder or a Hub dataset.", DATA)
    file: str | None = setting(None, "A Python file that defines `env.verdict`.", FILE)
    verdict: str | None = setting(None, "A reward function that gives the score. Null compares with `answer`.")
    max_steps: int = setting(1, "The most replies in an episode. The first reply with no call ends it.", ge=1)

    @model_validator(mode="after")
    def _verdict_has_a_file(self) -> Self:
        if bool(self.file) != bool(self.verdict):
            raise ValueError("env.verdict names a function in env.file. Set both, or neither")
        return self


class TerminalSettings(OwnTasksSettings):
    """[Terminal tasks](terminal.md) in a sandbox. `agent.actions` is `tools`."""

    name: Literal["terminal"] = setting(..., "The environment.")
    tasks: str | None = setting(None, "Harbor task folders, or HumanEval or MBPP rows. Null generates tasks.", DATA)
    generated: int = setting(1000, "The number of generated tasks.", ge=5, le=10**5)
    seed: int = setting(0, "Decides the generated tasks.", NO_LIMIT, ge=0)
    check_tasks: int = setting(
        8,
        "How many of your tasks to test first: the solution must pass, and doing nothing must fail.",
        MAY_CHANGE,
        ge=0,
    )
    withheld: list[Literal["shell", "view", "search", "edit"]] = setting(
        [], "Tools that the model is not offered. Calling one counts as cheating."
    )
    max_steps: int = setting(20, "The most steps in an episode, with harness calls and the final answer.", ge=1)
    view_lines: int = setting(100, "The lines that `view` shows at a time.", ge=1)
    output_chars: int = setting(4000, "The most characters of a result. The middle is left out.", ge=200)
    sandbox: Literal["bubblewrap", "unsafe-none"] = setting(
        "bubblewrap", "`unsafe-none` runs the model's commands as you, with your files and network.", MAY_CHANGE
    )
    command_seconds: float = setting(20.0, "The time limit of a command.", gt=0)
    test_seconds: float = setting(60.0, "The time limit of the tests, unless `task.toml` has one.", gt=0)
    memory_mb: int = setting(1024, "The memory limit of a command, with all its processes.", ge=64)
    disk_mb: int = setting(256, "The limit on an episode's files, which are held in memory.", ge=1)
    processes: int = setting(64, "The most processes and threads of a command.", ge=8)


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
