"""The generated files, openapi/* and docs/settings.md. Running this module rewrites them."""

import json

from app.api.app import fastapi_app
from app.config.root import Config
from tests.support.descriptions import describe_settings
from tests.support.programs import CHECKOUT
from tests.support.settings_page import settings_page


def generated_files():
    describe_settings()
    documents = {
        "openapi.json": fastapi_app().openapi(),
        "config.schema.json": Config.model_json_schema(),
    }
    return {
        CHECKOUT / "openapi" / name: json.dumps(document, indent=2) + "\n"
        for name, document in documents.items()
    } | {CHECKOUT / "docs" / "settings.md": settings_page()}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
