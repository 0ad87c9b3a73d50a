"""A provider's model, for the `ask` extra."""

from typing import Any

from pydantic_ai.exceptions import AgentRunError, UnexpectedModelBehavior, UserError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.wrapper import WrapperModel


class Provider(WrapperModel):
    """Providers' SDKs read an answer unchecked, so a malformed one can raise anything."""

    async def request(self, *arguments: Any, **options: Any) -> ModelResponse:
        try:
            return await super().request(*arguments, **options)
        except (AgentRunError, UserError):
            raise
        except Exception as error:
            raise UnexpectedModelBehavior(f"Its answer could not be read ({error})") from error
