from perdure.models.provider import ProviderModel


class OpenAIResponsesModel(ProviderModel):
    pass
