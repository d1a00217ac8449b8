"""Requests whose answers from SmolLM2-135M-Instruct are known."""

HI = [{"role": "user", "content": "Hi"}]  # 31 tokens when rendered
RED = {"prompt": "The sky is blue", "logit_bias": {"2382": 100}}  # 4 tokens in, then " red" for ever
CHAT = "/v1/chat/completions"
