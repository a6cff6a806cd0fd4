"""The answers of the routes that give numbers for texts. The numbers mean nothing."""

from typing import Any

from stoker.wire.apis import CLASSIFY, RERANK, SCORE, Api


def as_scores(api: Api, request: dict[str, Any], answer: Any) -> Any:
    """Turn an answer of embeddings into this route's. Any other route's stays as it is."""
    if api not in (RERANK, SCORE, CLASSIFY):
        return answer
    numbers = [item["embedding"][0] for item in answer["data"]]
    if api is RERANK:
        ranked = [
            {"score": number, "document": request["documents"][at], "index": at}
            for at, number in enumerate(numbers)
        ]
        return sorted(ranked, key=lambda item: -item["score"])[: request.get("top_n")]
    common = {"model": answer["model"], "usage": answer["usage"]}
    if api is SCORE:
        labels = len(request.get("label_token_ids") or [0])
        return common | {"object": "scoring", "scores": [[number] * labels for number in numbers]}
    data = [
        {"index": at, "label": "LABEL_1", "probs": [number, 1 - number], "num_classes": 2}
        for at, number in enumerate(numbers)
    ]
    return common | {"object": "list", "data": data}
