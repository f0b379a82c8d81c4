"""Every other provider, through pydantic-ai. Only `adapter` can be imported without it."""
