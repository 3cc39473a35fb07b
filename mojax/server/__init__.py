"""An OpenAI-compatible server around an `LLM`: see `process.serve`.

All of it but `server_options` needs the extra `serve`.
"""
