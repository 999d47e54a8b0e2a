# The families that have an Ollama template, in NAME.jinja. A model belongs to one if its own chat template writes
# these texts, with thinking off, after the first user message:
#
#   turns  for that message, a reply " answer " and a second message " more "
#   tools  for that message, a call to f with x = "y", and its result "result". Compared if the model takes tools.
#
# `template` names another family's file, and `marks` has what differs from ChatML's in it.
# `parsers` names Ollama's built-in readers of replies, without and with thinking, where the template cannot imply one.

chatml:
  turns: "<|im_end|>\n<|im_start|>assistant\n answer <|im_end|>\n<|im_start|>user\n more <|im_end|>\n\
    <|im_start|>assistant\n"
  tools: "<|im_end|>\n<|im_start|>assistant\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"y\"}}\n\
    </tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nresult\n</tool_response><|im_end|>\n\
    <|im_start|>assistant\n"

qwen3:
  turns: "<|im_end|>\n<|im_start|>assistant\n answer <|im_end|>\n<|im_start|>user\n more <|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n"
  tools: "<|im_end|>\n<|im_start|>assistant\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"y\"}}\n\
    </tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nresult\n</tool_response><|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n"

qwen3.5:
  turns: "<|im_end|>\n<|im_start|>assistant\nanswer<|im_end|>\n<|im_start|>user\nmore<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n"
  tools: "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n<tool_call>\n<function=f>\n<parameter=x>\ny\n\
    </parameter>\n</function>\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nresult\n</tool_response>\
    <|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
  # The qwen3.5 parser takes a reply for thinking unless the client turns that off. qwen3-coder reads the same calls.
  parsers: [qwen3-coder, qwen3.5]

qwen3.5-preserved:
  turns: "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nanswer<|im_end|>\n<|im_start|>user\nmore<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n"
  tools: "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n<tool_call>\n<function=f>\n<parameter=x>\ny\n\
    </parameter>\n</function>\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nresult\n</tool_response>\
    <|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
  parsers: [qwen3-coder, qwen3.5]

llama3.1:
  turns: "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\nanswer<|eot_id|>\
    <|start_header_id|>user<|end_header_id|>\n\nmore<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
  tools: "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n{\"name\": \"f\", \"parameters\": {\"x\": \"y\"}}\
    <|eot_id|><|start_header_id|>ipython<|end_header_id|>\n\n\"result\"<|eot_id|>\
    <|start_header_id|>assistant<|end_header_id|>\n\n"

gemma3:
  template: chatml
  marks:
    start: <start_of_turn>
    end: "<end_of_turn>\n"
    assistant: model
    trims_turns: true
    system_in_turn: true  # The system message opens the first user turn.
  turns: "<end_of_turn>\n<start_of_turn>model\nanswer<end_of_turn>\n\
    <start_of_turn>user\nmore<end_of_turn>\n<start_of_turn>model\n"
  tools: "<end_of_turn>\n<start_of_turn>model\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"y\"}}\n\
    </tool_call><end_of_turn>\n<start_of_turn>user\n<tool_response>\nresult\n</tool_response>\
    <end_of_turn>\n<start_of_turn>model\n"

phi3:
  template: chatml
  marks: {start: "<|", after_role: "|>\n", end: "<|end|>\n"}
  turns: "<|end|>\n<|assistant|>\n answer <|end|>\n\
    <|user|>\n more <|end|>\n<|assistant|>\n"
  tools: "<|end|>\n<|assistant|>\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"y\"}}\n\
    </tool_call><|end|>\n<|user|>\n<tool_response>\nresult\n</tool_response>\
    <|end|>\n<|assistant|>\n"

phi4:
  template: chatml
  marks: {after_role: "<|im_sep|>", end: "<|im_end|>"}
  turns: "<|im_end|><|im_start|>assistant<|im_sep|> answer <|im_end|>\
    <|im_start|>user<|im_sep|> more <|im_end|><|im_start|>assistant<|im_sep|>"
  tools: "<|im_end|><|im_start|>assistant<|im_sep|><tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"y\"}}\n\
    </tool_call><|im_end|><|im_start|>user<|im_sep|><tool_response>\nresult\n</tool_response>\
    <|im_end|><|im_start|>assistant<|im_sep|>"

phi4-mini:
  template: chatml
  marks: {start: "<|", after_role: "|>", end: "<|end|>"}
  turns: "<|end|><|assistant|> answer <|end|>\
    <|user|> more <|end|><|assistant|>"
  tools: "<|end|><|assistant|><tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"y\"}}\n\
    </tool_call><|end|><|user|><tool_response>\nresult\n</tool_response>\
    <|end|><|assistant|>"
