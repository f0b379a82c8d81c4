from perdure.models.provider import ProviderModel


class AnthropicModel(ProviderModel):
    pass
