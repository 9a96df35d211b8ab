"""The routes that say what is served: `GET /`, and one model's card."""

from collections.abc import Iterable, Sequence

from fastapi import FastAPI, HTTPException


def add(app: FastAPI, tasks: Sequence[str]) -> None:
    async def index() -> dict[str, object]:
        models = await app.state.openai_serving_models.show_available_models()
        routes = (
            f"{method} {getattr(route, 'path', '')}"
            for route in app.routes
            if getattr(route, "include_in_schema", False)
            for method in sorted(getattr(route, "methods", None) or ())
            if method != "HEAD"
        )
        return {
            "models": [model.id for model in models.data],
            "tasks": [*tasks],
            "routes": [*dict.fromkeys(routes)],
        }

    app.add_api_route("/", index, summary="What is served, and on which routes.")


def add_model(app: FastAPI) -> None:
    async def retrieve(model: str) -> object:
        cards = (await app.state.openai_serving_models.show_available_models()).data
        for card in cards:
            if card.id == model:
                return card.model_dump()
        raise HTTPException(404, no_such_model(model, (card.id for card in cards)))

    app.add_api_route("/v1/models/{model:path}", retrieve, summary="One model's card.")


def no_such_model(name: str, names: Iterable[str]) -> str:
    return f"There is no model {name[:200]!r}. These exist: {', '.join(map(repr, names))}."
