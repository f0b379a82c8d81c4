from perdure.models.provider import ProviderModel


class OpenAIChatModel(ProviderModel):
    pass
