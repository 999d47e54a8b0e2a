"""An OpenAI-compatible endpoint as a served model."""

from localrl.chat.thought_tags import THINK
from localrl.chat.tool_calls import assistant_message
from localrl.chat.wire import from_wire, to_wire
from localrl.recipe.endpoints import EndpointSettings
from localrl.records import Message
from localrl.rollout.agents import client
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest, ThreadedAgent
from localrl.serve.requests import ENDED, GenerationOptions, RequestError, ServedRequest, hung_up


class UpstreamModel(ThreadedAgent):
    """An agent that passes a client's request on to an endpoint, streams the reply back, and never retries."""

    def __init__(self, settings: EndpointSettings, thinking: bool | None) -> None:
        """`thinking` is how the model was trained, or None to leave it to the endpoint."""
        self._settings = settings
        self._thinking = thinking
        self._client = client.ChatClient(settings, "--api-key-env", retries=False)

    def close(self) -> None:
        self._client.close()

    def _reply(self, request: CompletionRequest) -> Completion | CompletionError:
        options = request.options if isinstance(request, ServedRequest) else GenerationOptions(request.max_tokens)
        thinking = False if request.max_tokens else self._thinking
        optional = ({} if thinking is None else client.thinking_switches(thinking)) | {"seed": request.seed % 2**31}
        optional |= {"stream_options": {"include_usage": True}} if options.watch else {}
        # With none, Ollama would take 1, whatever the model's own file says.
        optional["temperature"] = self._settings.temperature if request.temperature is None else request.temperature
        limits = dict.fromkeys(client.LIMITS, options.max_tokens) if options.max_tokens else {}

        def watch(reply: client.ChatReply) -> None:
            if not options.wanted():
                raise hung_up()
            if options.watch:
                options.watch(_text_of(reply))

        try:
            return _completion(self._client.complete(self._body(request, options), optional, limits, watch=watch))
        except client.ContextOverflow:
            return CompletionError("out_of_context")
        except client.EndpointError as error:
            name = f"The endpoint {self._settings.base_url}"
            if error.timed_out:
                raise RequestError(504, "upstream_timeout", f"{name} did not answer in time (serve.timeout).") from None
            # A key or a name that the endpoint refuses is this server's fault, and not its client's.
            status = error.status if error.status in (400, 413, 422, 429) else None
            raise RequestError(status or 502, "upstream_error", f"{name} {error}") from None

    def _body(self, request: CompletionRequest, options: GenerationOptions) -> client.Body:
        fields = {
            "temperature": request.temperature if "temperature" in options.passed_on else None,
            "stop": list(options.stops) or None,
            "tools": list(request.tools) or None,
            "stream": bool(options.watch),
        }
        left_out = () if request.tools else ("tool_choice", "parallel_tool_calls")
        passed_on = {name: value for name, value in options.passed_on.items() if name not in left_out}
        messages = to_wire(request.messages, client.REASONING if self._thinking is not False else ())
        own = {name: value for name, value in fields.items() if value is not None}
        return passed_on | own | {"model": self._settings.model, "messages": messages}


def _text_of(reply: client.ChatReply) -> Message:
    reasoning, content = THINK.split(reply.content, is_open=False)
    reasoning = reasoning or reply.reasoning.strip()
    return assistant_message(content.lstrip() if reply.reasoning else content, reasoning=reasoning)


def _completion(reply: client.ChatReply) -> Completion:
    message, is_stopped = _text_of(reply), reply.cut_off or bool(reply.refusal)
    try:
        message = from_wire(message | {"tool_calls": reply.calls})
    except ValueError:  # A malformed call is left in the text, as a local model's is.
        calls = [] if is_stopped else reply.calls
        message["content"] += "".join(f"\n<tool_call>{call['name']} {call['arguments']}" for call in calls)
    message |= {"refusal": reply.refusal} if reply.refusal else {}
    if reply.refusal or reply.finish not in ("stop", "length", "tool_calls", "function_call"):
        message[ENDED] = reply.finish
    read, written = reply.usage["prompt_tokens"], reply.usage["completion_tokens"]
    return Completion(message, is_stopped, billed=read + written, written=written)
