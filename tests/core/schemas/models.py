from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Line(BaseModel):
    model_config = ConfigDict(extra="forbid")
    item: str = Field(max_length=12)
    quantity: int = Field(ge=1, le=99)


class Invoice(BaseModel):
    model_config = ConfigDict(extra="forbid")
    customer: str = Field(max_length=12, description="Café or company")
    currency: Literal["EUR", "USD"]
    lines: list[Line] = Field(min_length=1, max_length=2)


class Offer(BaseModel):
    limit: float = float("inf")


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
FILTER = {
    "anyOf": [
        closed(city={"enum": ["Paris", "Rome"]}),
        closed(negated={"$ref": "#"}),
    ]
}


def doubling(levels):
    """Each definition uses the next twice."""
    definitions = {
        f"d{n}": closed(a=(ref := {"$ref": f"#/$defs/d{n + 1}"}), b=ref) for n in range(levels)
    }
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{levels}": INTEGER}}
