import bentoml


@bentoml.service(logging={"access": {"enabled": False}})
class App:
    @bentoml.api(route="/")
    async def echo(self, text: str) -> dict[str, str]:  # Async is BentoML's faster kind.
        return {"text": text}
