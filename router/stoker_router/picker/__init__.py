"""The Gateway API Inference Extension's endpoint picker: a gateway sends, and the router decides.

It needs the extra `picker`, and is imported only with `--picker-port`.
"""
