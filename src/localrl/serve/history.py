"""A request's messages as an episode, with the harness's calls put back. The episode is the current user turn."""

from dataclasses import dataclass, field
from itertools import takewhile

from localrl.chat.tool_calls import calls_in
from localrl.harness.workspace import Workspace
from localrl.records import Action, Episode, Message, Task, Turn, titled
from localrl.serve.client import RequestSpec
from localrl.serve.memory import ConversationPosition


@dataclass
class _Answered(Turn):
    """A reply with other than one answer, such as parallel calls."""

    answers: list[Message] = field(default_factory=list)

    @property
    def messages(self) -> list[Message]:
        return [self.message, *map(dict, self.answers)]


class History:
    """A request's messages, joined with the stored replies that they continue."""

    def __init__(self, messages: list[Message], position: ConversationPosition, spec: RequestSpec) -> None:
        self._messages, self._position, self._spec = messages, position, spec
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        replies = self._replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if spec.in_commands:  # The later ones are what the commands led to.
            users = [index for index in users if index < min(replies, default=len(messages))][-1:] or users[:1]
        self._users, self.start = set(users), users[-1]
        self.earlier_turns = len(users) - 1

    def episode(self, kind: str) -> Episode:
        messages, known = self._messages, self._position.known
        systems = [message["content"] for message in takewhile(lambda message: message["role"] == "system", messages)]
        episode = Episode(Task("", kind), 0, self._spec.system_for("\n".join(systems) if systems else None))
        for index in range(len(systems), self.start):
            if stored := known.get(index):
                episode.history += [*(m for turn in stored.turns[:-1] for m in turn.messages), stored.turns[-1].message]
            elif index in self._users and (stored := known.get(index + 1)):
                guided = messages[index]["content"] + titled(stored.guidance)
                episode.history.append({"role": "user", "content": guided})
            else:
                episode.history.append(messages[index])
        trailing = [message["content"] for message in self._answers(self.start)]  # Late system messages.
        episode.opening = "\n\n".join([messages[self.start]["content"], *trailing])
        for index in (index for index in self._replies if index > self.start):
            episode.turns += [*(known[index].turns[:-1] if index in known else ()), self._turn(index)]
        return episode

    def show(self, workspace: Workspace, has_files: bool) -> None:
        """What has come since the last reply that the workspace knows."""
        is_current = self._replies and (self._position.last or has_files)
        since = max(self._position.known, default=self._replies[-1] if is_current else 0)
        for index in range(since, len(self._messages)):
            if index in self._users:
                workspace.begin(self._messages[index]["content"])
            elif self._messages[index]["role"] == "assistant":
                for action, answer in zip(self._actions(index), self._answers(index), strict=False):
                    workspace.observe(action, answer["content"])

    def _turn(self, index: int) -> Turn:
        stored, answers = self._position.known.get(index), self._answers(index)
        message = stored.turns[-1].message if stored else self._messages[index]
        action = next(iter(self._actions(index)), None)
        if len(answers) == 1 and answers[0]["role"] != "system":
            return Turn(message, action, answers[0]["content"])
        return _Answered(message, action, "\n".join(answer["content"] for answer in answers), answers=answers)

    def _actions(self, index: int) -> list[Action]:
        reply = self._messages[index]
        return calls_in(reply) or ([Action.command(reply["content"])] if self._spec.in_commands else [])

    def _answers(self, index: int) -> list[Message]:
        """Results go by their order, as a client may have renamed the calls."""
        following = takewhile(lambda message: message["role"] != "assistant", self._messages[index + 1 :])
        return [{"role": message["role"], "content": message["content"]} for message in following]
