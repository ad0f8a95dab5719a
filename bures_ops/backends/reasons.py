"""Saying why a backend cannot be used."""


def summary(error: BaseException) -> str:
    """One line: a compiler's error can run to pages."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 400 else f'{text[:200]} ... {text[-200:]}'}"
