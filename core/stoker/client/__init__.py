"""A typed client for a router. These names are public; the modules behind them are not."""

from stoker.client.clients import AsyncClient, Client
from stoker.client.errors import AnswerError, RequestError
from stoker.client.registering import Registered
from stoker.client.tools import ToolCall

__all__ = ["AnswerError", "AsyncClient", "Client", "Registered", "RequestError", "ToolCall"]
