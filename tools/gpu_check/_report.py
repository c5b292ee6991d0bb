"""What the check prints."""


class Failure(Exception):
    """A step did not go as promised. Its text says what was seen."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def passed(step: str, detail: str) -> None:
    print(f"ok    {step:<12}{detail}", flush=True)


def mebibytes(size: int) -> str:
    return f"{size >> 20:,} MiB"
