"""A FastAPI service with a typed endpoint in front of Stoker.

uvicorn service:app
curl localhost:8000/triage --json '{"text": "The site is down!"}'
"""

from contextlib import asynccontextmanager
from typing import Literal

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, Field

from stoker.client import AnswerError, AsyncClient, RequestError


class Ticket(BaseModel):
    text: str = Field(max_length=4000)


class Triage(BaseModel):
    team: Literal["billing", "shipping", "engineering"]
    is_urgent: bool


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with AsyncClient() as client:
        yield {"stoker": client}


app = FastAPI(lifespan=lifespan)


@app.post("/triage")
async def triage(ticket: Ticket, request: Request) -> Triage:
    prompt = f"Triage this support ticket as JSON.\n\n{ticket.text}"
    try:
        return await request.state.stoker.generate(Triage, prompt, temperature=0, max_tokens=60)
    except AnswerError as error:
        raise HTTPException(502, str(error)) from None
    except RequestError as error:
        raise HTTPException(503, str(error), {"retry-after": f"{error.retry_after or 1}"}) from None
