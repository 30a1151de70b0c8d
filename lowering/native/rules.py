"""When a native kernel applies."""

from jaxops._base.target import Answer, Request


def find(request: Request) -> Answer:
    return "there is none for this primitive"
