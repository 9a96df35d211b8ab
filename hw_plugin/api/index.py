"""`GET /`: what is served, and on which routes."""

from collections.abc import Sequence

from fastapi import FastAPI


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
