"""A server of OpenAI's and Anthropic's APIs around an `AsyncLLM`: see `process.serve`.

All of it but `server_options` needs the extra `serve`.
"""
