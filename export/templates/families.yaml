# The families that have an Ollama template, in NAME.jinja. A model belongs to one if its own chat template writes
# these texts, with thinking off, after the first user message:
#
#   turns  for that message, a reply " answer " and a second message " more "
#   tools  for that message, a call to f with x = "y", and its result "result". Compared if the model takes tools.
#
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
