"""Extract an invoice. A senseless answer goes back to the model with the reason."""

from typing import Literal

from pydantic import BaseModel, Field, field_validator

from stoker.client import Client

EMAIL = "Acme Ltd bills you for 3 pens. The total is 6 EUR."


class Invoice(BaseModel):
    vendor: str = Field(max_length=30)
    quantity: int = Field(ge=1, le=999)
    currency: Literal["EUR", "USD", "GBP"]

    @field_validator("vendor")
    @classmethod
    def is_a_name(cls, vendor: str) -> str:
        if vendor.strip().lower() in ("", "n/a", "unknown"):
            raise ValueError("give the name of the company that sent the invoice")
        return vendor


with Client() as client:
    prompt = f"{EMAIL}\n\nWrite this invoice as JSON."
    print(repr(client.generate(Invoice, prompt, retries=2, temperature=0, max_tokens=100)))
