"""The settings of each environment."""

from copy import copy
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import field_validator, model_validator

from localrl.recipe.endpoints import GraderSettings, plain_address
from localrl.recipe.section import (
    COMMAND,
    DATA,
    FILE,
    FOLDER,
    MAY_CHANGE,
    NO_LIMIT,
    PROMPT_ADDITION,
    Limit,
    Section,
    setting,
)

_GRADED_PASS = 0.7


class AnyEnvSettings(Section):
    """The settings that all environments share, and what other modules need to know about a kind without opening it."""

    is_builtin: ClassVar[bool] = False
    """Whether it is defined and graded by localrl, and not by the user's code or rows."""
    has_both_splits: ClassVar[bool] = True
    """False where it may have only one of `seen` and `unseen`."""
    expert_can_serve: ClassVar[bool] = False
    """Whether its scripted expert can play from a conversation alone, as `improve.expert` needs."""

    validation_tasks: int | None = setting(
        None,
        "Training tasks to set aside for validation. Null takes an eighth, at most 32, if there are 64 or more.",
        ge=0,
    )

    @classmethod
    def defaults(cls, harness: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The defaults that this kind changes, by section. `harness` is that section as the recipe has it."""
        return {}

    def missing_expert(self) -> str:
        """What to set for `sft.demonstrations`, if the environment has no scripted expert."""
        return ""

    def needs_tool_calls(self, harness_is_on: bool) -> bool:
        """Whether any plain text is the final answer, so that actions cannot be text."""
        return False


class HouseholdSettings(AnyEnvSettings):
    """The built-in [household errands](environments.md#household)."""

    is_builtin = True
    expert_can_serve = True

    name: Literal["household"] = setting(..., "The environment.")
    max_steps: int = setting(8, "The most steps in an episode, harness calls included.", ge=1)
    houses: int = setting(12, "The number of seen houses, and of unseen ones.", ge=1, le=1000)
    seed: int = setting(0, "Decides the layouts and which tasks are held out.", NO_LIMIT, ge=0)


class AlfworldSettings(AnyEnvSettings):
    """The [ALFWorld](environments.md#alfworld) benchmark's text games."""

    is_builtin = True
    expert_can_serve = True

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

    has_both_splits = False

    unseen_tasks: str | None = setting(None, "Further tasks, in the form of `env.tasks`, to score as `unseen`.", DATA)
    held_out: float = setting(0.2, "The share of the tasks that is held out for evaluation, as `seen`.", ge=0, le=1)
    pass_score: float = setting(1.0, "An episode with this score or more is won.")


class GradedSettings(OwnTasksSettings):
    """The settings of environments whose episodes end with an answer in words."""

    grader: GraderSettings | None = setting(
        None, f"A model that grades each answer by a rubric. With it, `env.pass_score` defaults to {_GRADED_PASS}."
    )

    @model_validator(mode="before")
    @classmethod
    def _one_grader(cls, raw: Any) -> Any:
        if not isinstance(raw, dict) or not raw.get("grader"):
            return raw
        if raw.get("verdict"):
            raise ValueError("env.grader and env.verdict would both give the score. Set one to null")
        return {"pass_score": _GRADED_PASS} | raw


class AnsweredSettings(GradedSettings):
    """The settings of environments that can grade a reply against the `answer` of its row."""

    answer_form: str = setting(
        'End your reply with "Answer:" and then the answer alone.',
        "Added to the system prompt when replies are graded against the rows' "
        "[answers](own.md#how-answers-are-matched). With `sft.data`, it is empty by default.",
        PROMPT_ADDITION,
    )


def _for_own_tools(harness: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {"agent": {"actions": "tools"}} | ({} if harness else {"harness": {"mode": "off"}})


class ToolsSettings(AnsweredSettings):
    """[Your own class](own.md#write-a-class-of-tools), whose methods are the tools, or a file of functions.

    `agent.actions` defaults to `tools`. `harness.mode` is `off` unless the recipe has a `harness` section.
    """

    name: Literal["tools"] = setting(..., "The environment.")
    file: str = setting(..., "A Python file that defines the class, or the functions.", FILE)
    factory: str = setting("Environment", "The name of the class, or of a function that returns an instance.")
    tasks: str | None = setting(
        None, "Rows whose columns are passed to `reset`. Null lets the class make its tasks.", DATA
    )
    seeds: int = setting(1000, "The number of tasks, where the class makes its own.", ge=5, le=10**6)
    verdict: str | None = setting(None, "A reward function in that file, which gives an episode's score.")
    expert: str | None = setting(None, "A generator function in that file, which plays demonstrations.")
    withheld: list[str] = setting([], "Methods that the model is not offered. Calling one counts as cheating.")
    read_only: list[str] = setting([], "Tools that [change nothing](own.md#read-only-tools).")
    legacy_prompts: bool = setting(
        False,
        "Prompt as release 0.1 did: one call a reply, a line that says so, and results as Python writes them. "
        "It is on in the runs of that release.",
    )
    max_steps: int = setting(8, "The most steps in an episode, with harness calls and the final answer.", ge=1)
    timeout: float = setting(60.0, "Seconds that a method may take, before its episode is given up.", MAY_CHANGE, gt=0)

    @classmethod
    def defaults(cls, harness: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return _for_own_tools(harness)

    def missing_expert(self) -> str:
        return "" if self.expert else "Set env.expert or sft.teacher"

    def needs_tool_calls(self, harness_is_on: bool) -> bool:
        return self.grader is not None


class PromptsSettings(AnsweredSettings):
    """[A dataset of prompts](own.md#train-on-a-file-of-prompts).

    `harness.mode` defaults to `off`. With it on, `env.max_steps` defaults to 4 and `agent.actions` to `tools`.
    """

    name: Literal["prompts"] = setting(..., "The environment.")
    tasks: str = setting(..., "Rows with a `prompt` column: a file, a folder or a Hub dataset.", DATA)
    system: str = setting("", "The system prompt of each row that has none of its own.")
    file: str | None = setting(None, "A Python file that defines `env.verdict`.", FILE)
    verdict: str | None = setting(None, "A reward function that gives the score. Null compares with `answer`.")
    max_steps: int = setting(1, "The most replies in an episode. The first reply with no call ends it.", ge=1)

    @classmethod
    def defaults(cls, harness: dict[str, Any]) -> dict[str, dict[str, Any]]:
        if harness.get("mode", "off") == "off":
            return {"harness": {"mode": "off"}}
        return {"env": {"max_steps": 4}, "agent": {"actions": "tools"}}

    def missing_expert(self) -> str:
        return "Set sft.teacher, or use sft.data"

    def needs_tool_calls(self, harness_is_on: bool) -> bool:
        return harness_is_on

    @model_validator(mode="after")
    def _verdict_has_a_file(self) -> Self:
        if bool(self.file) != bool(self.verdict):
            raise ValueError("env.verdict names a function in env.file. Set both, or neither")
        return self


class OwnAgentSettings(GradedSettings):
    """[Your own agent](agent.md), as a function or a command.

    `harness.mode` is `off`, `agent.actions` is `tools`, and `agent.max_reply_tokens` defaults to 512.
    """

    name: Literal["agent"] = setting(..., "The environment.")
    tasks: str = setting(..., "Rows or logged conversations, each of which the agent gets as its task.", DATA)
    file: str | None = setting(None, "A Python file that defines `env.function` or `env.verdict`.", FILE)
    function: str = setting("rollout", "A function of `task`, `base_url`, `api_key` and `model`, plain or async.")
    command: list[str] = setting([], "A program and its arguments, to run in place of the function.", COMMAND)
    verdict: str | None = setting(None, "A reward function that grades the answer. Null compares with `answer`.")
    read_only: list[str] = setting([], "Tools that [change nothing](own.md#read-only-tools).")
    max_steps: int = setting(20, "The most requests in an episode. The agent is stopped at one more.", ge=1)
    timeout: float = setting(
        300.0, "Seconds that the agent may take to make its next request or to finish.", MAY_CHANGE, gt=0, le=10**5
    )

    @classmethod
    def defaults(cls, harness: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return {"harness": {"mode": "off"}, "agent": {"actions": "tools", "max_reply_tokens": 512}}

    def missing_expert(self) -> str:
        return "Set sft.teacher to the model that your agent uses now, or give its logs as sft.data"

    def needs_tool_calls(self, harness_is_on: bool) -> bool:
        return True

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if not self.file and not self.command:
            raise ValueError("name the agent, with env.file and env.function, or with env.command")
        if self.verdict and not self.file:
            raise ValueError("env.verdict names a function in env.file, which is not set")
        if self.command and self.file and not self.verdict:
            raise ValueError("env.file and env.command both name an agent. Remove one")
        return self


class McpSettings(AnsweredSettings):
    """[The tools of an MCP server](own.md#use-an-mcp-server), with a dataset of prompts.

    `agent.actions` is `tools`. `harness.mode` is `off` unless the recipe has a `harness` section.
    """

    name: Literal["mcp"] = setting(..., "The environment.")
    tasks: str = setting(..., "Rows with a `prompt` column, or logged conversations.", DATA)
    command: list[str] = setting([], "A server that speaks on standard input and output, and its arguments.", COMMAND)
    pass_env: list[str] = setting(
        [], "Names of the environment variables that the command gets, besides `HOME`, `PATH` and the like.", MAY_CHANGE
    )
    url: str | None = setting(None, "The address of a running server, in place of `env.command`.")
    file: str | None = setting(None, "A Python file that defines `env.verdict`.", FILE)
    verdict: str | None = setting(None, "A reward function that gives the score. Null compares with `answer`.")
    read_only: list[str] = setting([], "Tools that [change nothing](own.md#read-only-tools).")
    max_steps: int = setting(8, "The most steps in an episode, with harness calls and the final answer.", ge=1)
    timeout: float = setting(60.0, "Seconds that a call may take, before its episode is given up.", MAY_CHANGE, gt=0)

    @classmethod
    def defaults(cls, harness: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return _for_own_tools(harness)

    def missing_expert(self) -> str:
        return "Set sft.teacher, or use sft.data"

    def needs_tool_calls(self, harness_is_on: bool) -> bool:
        return True

    @field_validator("url")
    @classmethod
    def _plain_address(cls, value: str | None) -> str | None:
        return value and plain_address(value)

    @model_validator(mode="after")
    def _one_server(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("name the server with either env.command or env.url")
        if self.pass_env and self.url:
            raise ValueError("env.pass_env is for a server that env.command starts")
        if any("=" in name for name in self.pass_env):
            raise ValueError("env.pass_env takes names alone. Set their values in your shell")
        if bool(self.file) != bool(self.verdict):
            raise ValueError("env.verdict names a function in env.file. Set both, or neither")
        return self


class TerminalSettings(OwnTasksSettings):
    """[Terminal tasks](terminal.md) in a sandbox or a container. `agent.actions` is `tools`."""

    is_builtin = True

    name: Literal["terminal"] = setting(..., "The environment.")
    tasks: str | None = setting(None, "Harbor task folders, or HumanEval or MBPP rows. Null generates tasks.", DATA)
    generated: int = setting(1000, "The number of generated tasks.", ge=5, le=10**5)
    seed: int = setting(0, "Decides the generated tasks.", NO_LIMIT, ge=0)
    check_tasks: int = setting(
        8,
        "How many of your tasks to check before the run starts. The others are checked when first used.",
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
        "bubblewrap",
        "For tasks with no image. `unsafe-none` runs the model's commands as you, with your files and network.",
        MAY_CHANGE,
    )
    allow_network: bool = setting(False, "Give the model a network in the tasks whose `task.toml` asks for one.")
    command_seconds: float = setting(20.0, "The time limit of a command.", gt=0)
    test_seconds: float | None = setting(
        None, "The tests' time limit, unless `task.toml` has one. Null is 600 for Harbor tasks and 60 for others.", gt=0
    )
    memory_mb: int = setting(1024, "The memory limit of a command's processes, unless `task.toml` has one.", ge=64)
    disk_mb: int = setting(256, "The limit on the files that an episode writes, which are held in memory.", ge=1)
    processes: int = setting(64, "The most processes and threads of a command.", ge=8)

    @classmethod
    def defaults(cls, harness: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return {"agent": {"actions": "tools"}}

    def needs_tool_calls(self, harness_is_on: bool) -> bool:
        return True


class CustomSettings(AnyEnvSettings):
    """[Your own subclass](environments.md#custom) of `localrl.Environment`."""

    has_both_splits = False

    name: Literal["custom"] = setting(..., "The environment.")
    file: str = setting(..., "A Python file that defines the class.", FILE)
    factory: str = setting(..., "The name of the class, or of a function that returns an instance.")
    held_out: float = setting(0.2, "The share of the tasks to hold out, if the class holds out none.", ge=0, le=1)
    max_steps: int = setting(8, "The most steps in an episode, harness calls included.", ge=1)


EnvSettings = (
    HouseholdSettings
    | AlfworldSettings
    | ToolsSettings
    | PromptsSettings
    | OwnAgentSettings
    | McpSettings
    | TerminalSettings
    | CustomSettings
)
"""A new kind of environment joins this union, and has an entry in `localrl.envs.registry`."""

BY_NAME: dict[str, type[AnyEnvSettings]] = {
    get_args(kind.model_fields["name"].annotation)[0]: kind for kind in get_args(EnvSettings)
}


def kind_of(env: Any) -> type[AnyEnvSettings]:
    """The class of an `env` section that has not been validated. The base class stands for any that is unknown."""
    return BY_NAME.get(str(env.get("name")), AnyEnvSettings) if isinstance(env, dict) else AnyEnvSettings


def has_sft_data(raw: dict[str, Any]) -> bool:
    return isinstance(raw.get("sft"), dict) and bool(raw["sft"].get("data"))


def omit_prompt_additions(raw: dict[str, Any]) -> None:
    """For a model that is trained on the user's own prompts: adds no text to them, unless the recipe sets some."""
    for name, field in kind_of(raw.get("env")).model_fields.items():
        if PROMPT_ADDITION in field.metadata:
            raw["env"].setdefault(name, "")


def has_legacy_prompts(env: Any) -> bool:
    """For an `env` section that was saved with every setting. `read_only` came with the present prompts."""
    return kind_of(env) is ToolsSettings and "read_only" not in env


def with_defaults_of_env(raw: Any) -> Any:
    """A copy of a recipe, with the defaults that depend on its environment filled in."""
    if not isinstance(raw, dict) or not all(isinstance(raw.get(name, {}), dict) for name in ("agent", "harness")):
        return raw
    defaults = kind_of(raw.get("env")).defaults(raw.get("harness", {}))
    raw = raw | {name: section | raw.get(name, {}) for name, section in defaults.items()}
    if has_sft_data(raw):
        raw["env"] = copy(raw.get("env"))
        omit_prompt_additions(raw)
    return raw
